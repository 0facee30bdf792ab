// The time loop's engine, for either pass. A round runs one or two phases, and a phase is a product
// with weights, then a `Step` that works on the result element by element.
//
// A thread block owns some rows and a slice of the units for the whole loop, and keeps that slice's
// weights in shared memory if they fit. Its warps take its items in turn. Where there are fewer
// items than warps, several warps split an item's terms, and the first of them runs the Step.
//
// A Step publishes the next phase's operand through L2, already encoded for the tensor cores. Its
// warp then adds one to those rows' arrivals, and the next phase's warps wait until every unit of
// their rows has arrived. Nothing else is synchronised, so one warp's memory traffic overlaps
// another's products. Operands alternate between two buffers: whoever writes round n + 2 has waited
// for all who read round n. Thread blocks wait for each other, so the launch is cooperative.
#pragma once

#include "device/barrier.cuh"
#include "rnn/sm80/kernels/arithmetic.cuh"
#include "rnn/sm80/kernels/site.cuh"

namespace keel::rnn::sm80 {

template <class Arithmetic, bool kIsLstm, bool kProjecting, Tiling kTiling, bool kAligned>
class Loop {
  using Operand = Arithmetic::Operand;

 public:
  static constexpr bool kLstm = kIsLstm;
  static constexpr bool kProjects = kProjecting;
  static constexpr int kGates = kLstm ? 4 : 3;

  using Place = Site<typename Arithmetic::Element, kAligned>;

  // The operands of a phase for one item's rows, in one round.
  class Outlet {
   public:
    KEEL_DEVICE Outlet(const Schedule& schedule, const Phase& reader, int round, int row_item)
        : reader_(reader),
          first_tile_(round % 2 * schedule.row_items * kTiling.rows),
          arrivals_(reader.arrivals + i64{row_item} * kArrivalsStride) {}

    // A Step does this first, since others wait for it. A lone patch is announced at once.
    template <int kCount>
    KEEL_DEVICE void publish(const Place& site, const Patch (&patches)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Arithmetic::encode(Stored<typename Arithmetic::Element, true>::of(site.trimmed(patches[i])))
            .write(address(site.row_tile(), site.unit_tile() * kCount + i));
      }
      if constexpr (kTiling.is_single()) arrive();
    }

    KEEL_DEVICE uint4* address(int row_tile, int term_tile) const {
      return Operand::address(reader_.operands,
                              i64{first_tile_ + row_tile} * reader_.depth + term_tile);
    }

    KEEL_DEVICE void arrive() const {
      __syncwarp();
      if (lane_index() == 0) advance_counter(arrivals_);
    }

    // The count may wrap.
    KEEL_DEVICE void await(u32 count) const {
      while (static_cast<int>(read_counter(arrivals_) - count) < 0) {
      }
      __syncwarp();
    }

   private:
    const Phase& reader_;
    int first_tile_;
    u32* arrivals_;
  };

  // `gates` is how many results the recurrent product has for each unit.
  KEEL_DEVICE Loop(const Tensors& arguments, const Schedule& schedule, int gates)
      : arguments_(arguments), schedule_(schedule) {
    uint4* shared = &shared_storage<uint4>() + partial_sum_bytes(splits()) / sizeof(uint4);
#pragma unroll
    for (int i = 0; i < kPhases; ++i) {
      const Phase& phase = schedule_.phases[i];
      const i64 item_chunks =
          i64{phase.depth} * (i == 0 ? gates : 1) * kTiling.units * Operand::kStride;
      weights_[i] = static_cast<const uint4*>(phase.weights) + first_unit_item(phase) * item_chunks;
      if (!schedule_.weights_are_resident) continue;
      const int chunks = own_unit_items(phase) * static_cast<int>(item_chunks);
#pragma unroll 8
      for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
        shared[chunk] = __ldg(weights_[i] + chunk);
      }
      weights_[i] = shared;
      shared += chunks;
    }
    __syncthreads();
  }

  // A Step has `kResults` products for each unit, `gather(site)` to load what else it needs, and
  // `finish(site, gathered, products, outlet)`. Unless it `multiplies()`, its products are zero.
  template <int kPhase, class Step>
  KEEL_DEVICE void run(int round, const Step& step) const {
    const Phase& phase = schedule_.phases[kPhase];
    const Phase& other = schedule_.phases[kPhases - 1 - kPhase];
    const int operand_round = kPhase == 0 ? round - 1 : round;
    const int first_row_item = blockIdx.x / schedule_.slices * schedule_.row_items_per_block;
    const int unit_items = own_unit_items(phase);
    const int items =
        unit_items * min(schedule_.row_items_per_block, schedule_.row_items - first_row_item);
    const int split = warp_ % splits();

    for (int item = warp_ / splits(); item < items; item += kWarps / splits()) {
      const int row_item = first_row_item + item / unit_items;
      const int unit_item = first_unit_item(phase) + item % unit_items;
      const auto each_patch = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kTiling.rows * kTiling.units; ++i) {
          const int unit_tile = unit_item * kTiling.units + i % kTiling.units;
          if (kTiling.units > 1 && unit_tile * kPatchSide >= phase.units) continue;
          visit(i, row_item * kTiling.rows + i / kTiling.units, unit_tile);
        }
      };

      // One patch's inputs can wait in registers while the product runs. More wait in L2.
      typename Step::Inputs inputs;
      each_patch([&](int, int row_tile, int unit_tile) {
        if constexpr (!kTiling.is_single()) {
          step.gather(Prefetcher(arguments_, phase.units, row_tile, unit_tile));
        } else if (split == 0) {
          inputs = step.gather(Place(arguments_, phase.units, row_tile, unit_tile));
        }
      });

      const Outlet source(schedule_, phase, operand_round, row_item);
      // Even with nothing to multiply: an early arrival would be counted for the round before.
      source.await(static_cast<u32>(operand_round + 1) * other.unit_items);
      Patch products[kTiling.rows * kTiling.units][Step::kResults]{};
      if (step.multiplies()) {
        multiply(products, source.address(row_item * kTiling.rows, 0), weights_[kPhase],
                 item % unit_items, phase.depth, split);
        if (splits() > 1) add_splits(products[0], split);
      }
      if (split != 0) continue;

      const Outlet outlet(schedule_, other, round, row_item);
      each_patch([&](int i, int row_tile, int unit_tile) {
        const Place site(arguments_, phase.units, row_tile, unit_tile);
        if constexpr (!kTiling.is_single()) inputs = step.gather(site);
        step.finish(site, inputs, products[i], outlet);
      });
      if constexpr (!kTiling.is_single()) outlet.arrive();
    }
  }

 private:
  using Prefetcher = Site<typename Arithmetic::Element, kAligned, true>;

  static constexpr int kPhases = kProjects ? 2 : 1;

  KEEL_DEVICE int splits() const { return kTiling.is_single() ? schedule_.splits : 1; }

  KEEL_DEVICE int first_unit_item(const Phase& phase) const {
    return blockIdx.x % schedule_.slices * phase.unit_items_per_block;
  }

  KEEL_DEVICE int own_unit_items(const Phase& phase) const {
    return max(0, min(phase.unit_items_per_block, phase.unit_items - first_unit_item(phase)));
  }

  // Operands go from memory straight to registers, through a ring that hides the latency of L2.
  template <int kPatches, int kResults>
  KEEL_DEVICE void multiply(Patch (&products)[kPatches][kResults], const uint4* operands,
                            const uint4* weights, int unit_item, int depth, int split) const {
    struct Slot {
      Operand patches[kTiling.rows];
      Operand blocks[kTiling.units][kResults];
    };
    using Totals = Sums<typename Arithmetic::Sum>[kPatches][kResults];
    // A single patch's inputs wait in registers too.
    constexpr int kRegisters = (kTiling.is_single() ? 128 : 192) - Arithmetic::kWorkingRegisters;
    constexpr int kFitting = (4 * kRegisters - sizeof(Totals)) / sizeof(Slot);
    constexpr int kSlots = kFitting < 2 ? 2 : kFitting > 4 ? 4 : kFitting;

    const i64 tile_stride = i64{depth} * Operand::kStride;
    weights += unit_item * kTiling.units * kResults * tile_stride + lane_index();
    const auto fetch = [&](Slot& slot, int term) {
#pragma unroll
      for (int row = 0; row < kTiling.rows; ++row) {
        slot.patches[row] =
            Operand::read_fresh(operands + row * tile_stride + term * Operand::kStride);
      }
#pragma unroll
      for (int i = 0; i < kTiling.units * kResults; ++i) {
        slot.blocks[i / kResults][i % kResults] =
            Operand::read(weights + i / kResults * kResults * tile_stride +
                          (term * kResults + i % kResults) * Operand::kStride);
      }
    };

    const int first = depth * split / splits();
    const int end = depth * (split + 1) / splits();
    Slot ring[kSlots]{};
    Totals totals{};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (first + i < end) fetch(ring[i], first + i);
    }
#pragma unroll 1
    for (int term = first; term < end; term += kSlots) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        if (term + i >= end) break;
#pragma unroll
        for (int j = 0; j < kPatches * kResults; ++j) {
          const int patch = j / kResults;
          Arithmetic::add_product(totals[patch][j % kResults],
                                  ring[i].patches[patch / kTiling.units],
                                  ring[i].blocks[patch % kTiling.units][j % kResults]);
        }
        if (term + i + kSlots < end) fetch(ring[i], term + i + kSlots);
      }
    }
#pragma unroll
    for (int j = 0; j < kPatches * kResults; ++j) {
      products[j / kResults][j % kResults] = totals[j / kResults][j % kResults].patch();
    }
  }

  // Leaves the item's whole products with its first warp.
  template <int kResults>
  KEEL_DEVICE void add_splits(Patch (&products)[kResults], int split) const {
    void* partial_sums = &shared_storage<uint4>();
    const NamedBarrier item_warps{1 + warp_ / splits(), splits() * kWarpSize};
    if (split != 0) {
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        write_patch(partial_sums, warp_ * kSavedGates + i, products[i]);
      }
    }
    item_warps.sync();
    for (int warp = warp_ + 1; split == 0 && warp < warp_ + splits(); ++warp) {
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        products[i] += read_patch(partial_sums, warp * kSavedGates + i);
      }
    }
    item_warps.sync();
  }

  const Tensors& arguments_;
  const Schedule& schedule_;
  int warp_ = warp_index();
  const uint4* weights_[kPhases];
};

}  // namespace keel::rnn::sm80
