// One turn as one large product, with the cell as its epilogue.
//
// A cluster takes a tile of sequences and units, and its blocks split the terms. In each block, one
// thread streams panels of weights and operands into a ring with TMA, and one or two warpgroups
// multiply them. They leave their sums where the ring was. After a cluster barrier, each block
// takes some of the tile's rows: its threads add up all the blocks' sums, run the cell, and write
// the next launch's operands as panels.
//
// A launch starts while the one before is ending. Until that has ended, it only loads the weights
// and brings the cell's inputs into L2.
#pragma once

#include "device/tma.cuh"
#include "rnn/cuda/kernels/turn.cuh"
#include "rnn/sm90/arguments.h"
#include "rnn/sm90/kernels/product.cuh"

namespace keel::rnn::sm90 {

// `Pass` is a cuda::Forward or a cuda::Backward.
template <class Pass, int kUnits>
class Step {
  using PassArguments = Arguments<typename Pass::PassTensors>;

 public:
  KEEL_DEVICE static void run(const PassArguments& arguments) {
    const Step step(arguments);
    admit_next_kernel();
    if (threadIdx.x == 0) {
      step.shared_.ring.init(arguments.tiling.rows / kWarpRows);
      fence_async_proxy();
    }
    __syncthreads();

    const int warp = warp_index();
    if (warp < arguments.tiling.rows / kWarpRows) {
      step.multiply(warp);
    } else if (warp == kLoadingWarp) {
      in_one_lane([&] { step.load(); });
    } else if (warp > kLoadingWarp) {
      step.prefetch_inputs();
    }
    await_previous_kernel();
    step.run_cells();
  }

 private:
  using Place = Pass::Place;
  using Element = Place::Element;
  using Wide = Place::Wide;

  static constexpr int kColumns = kUnits * Pass::kProducts;
  static constexpr int kStages = stages_for(kColumns);
  static constexpr int kLoadingWarp = kMostRows / kWarpRows;
  static constexpr int kRowStrips = kUnits / kStripWidth;

  struct Stage {
    SharedTile<kMostRows, kPanelColumns> operands;
    SharedTile<kColumns, kPanelColumns> weights;
  };

  struct Shared {
    union {
      Stage stages[kStages];
      float sums[kMostRows][kColumns + 8];  // The padding spreads a warp's rows over the banks.
    };
    Pipeline<kStages> ring;
  };
  static_assert(sizeof(Shared) == shared_bytes_for(kColumns));

  KEEL_DEVICE explicit Step(const PassArguments& arguments)
      : arguments_(arguments), tiling_(arguments.tiling) {
    const u32 row_tiles = ceil_div(arguments.turn.sequences, tiling_.rows);
    const u32 tile = blockIdx.x / tiling_.splits;
    split_ = blockIdx.x % tiling_.splits;
    // Neighbours share their weights, which are what may not fit in L2.
    row_tile_ = tile % row_tiles;
    unit_tile_ = tile / row_tiles;
    rows_ = min(tiling_.rows, arguments.turn.sequences - row_tile_ * tiling_.rows);
    const int panels = arguments.multiplies ? tiling_.panels : 0;
    first_panel_ = panels * split_ / tiling_.splits;
    panels_ = panels * (split_ + 1) / tiling_.splits - first_panel_;
  }

  KEEL_DEVICE void load() const {
    // Turns go through the terms back and forth, so each starts with the weights that L2 still has.
    const auto panel = [&](int use) {
      return first_panel_ + (arguments_.turn.number % 2 == 0 ? use : panels_ - 1 - use);
    };
    const u32 operand_bytes = rows_ * kLineBytes;
    const auto load_weights = [&](int use) {
      auto& weights = shared_.stages[use % kStages].weights;
      Barrier& done = shared_.ring.acquire(use);
      done.arrive_expecting(sizeof(weights) + operand_bytes);
      const i64 index = i64{unit_tile_} * tiling_.panels + panel(use);
      load_bytes(weights, arguments_.weights + index * sizeof(weights), done);
    };

    const int early = min(panels_, kStages);
    for (int use = 0; use < early; ++use) load_weights(use);
    await_previous_kernel();
    for (int use = 0; use < panels_; ++use) {
      if (use >= early) load_weights(use);
      const i64 index = i64{row_tile_} * tiling_.panels + panel(use);
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(shared_address(&shared_.stages[use % kStages].operands)),
          "l"(arguments_.operands + index * tiling_.rows * kLineBytes), "r"(operand_bytes),
          "r"(shared_.ring.full(use).address())
          : "memory");
    }
  }

  // Rows past the batch hold whatever shared memory did, and nothing reads their sums.
  KEEL_DEVICE void multiply(int warp) const {
    Accumulator<kColumns> product[1]{};
    auto& sums = product[0];
#pragma unroll 1
    for (int use = 0; use < panels_; ++use) {
      const Stage& stage = shared_.stages[use % kStages];
      shared_.ring.wait(use);
      start_adding_panels<Element>(product, stage.operands, warp / kWarpsPerGroup * kGroupRows,
                                   stage.weights);
      finish<1>();
      if (use > 0) shared_.ring.release_as_warp(use - 1);
    }
    finish<0>(sums);

    NamedBarrier{1, tiling_.rows / kWarpRows * kWarpSize}.sync();  // Nothing reads the ring now.
#pragma unroll
    for (int i = 0; i < sums.kSize; i += 2) {
      float* row = shared_.sums[warp * kWarpRows + sums.first_row() + sums.row_offset(i)];
      *reinterpret_cast<float2*>(row + sums.first_column() + sums.column_offset(i)) = {sums[i],
                                                                                       sums[i + 1]};
    }
  }

  // The block's strips are those of every `splits`-th row.
  KEEL_DEVICE int strips() const { return ceil_div(rows_ - split_, tiling_.splits) * kRowStrips; }
  KEEL_DEVICE int row_of(u32 strip) const { return strip / kRowStrips * tiling_.splits + split_; }
  KEEL_DEVICE static int unit_of(u32 strip) { return strip % kRowStrips * kStripWidth; }

  KEEL_DEVICE Place place_of(int strip) const {
    return {arguments_,
            strip < strips() ? row_tile_ * tiling_.rows + row_of(strip) : arguments_.batch,
            unit_tile_ * kUnits + unit_of(strip), arguments_.hidden};
  }

  // From device memory to L2, while the product runs. A sector is 32 bytes.
  KEEL_DEVICE void prefetch_inputs() const {
    constexpr int kFirst = (kLoadingWarp + 1) * kWarpSize;
    constexpr int kApart = 32 / (kStripWidth * sizeof(Element));
    for (int i = (threadIdx.x - kFirst) * kApart; i < strips(); i += (kThreads - kFirst) * kApart) {
      Pass::prefetch(arguments_, place_of(i), arguments_.turn.number);
    }
  }

  KEEL_DEVICE void run_cells() const {
    // Each thread has two strips in flight.
    for (int first = 0; first == 0 || first < strips(); first += 2 * kThreads) {
      const int numbers[] = {first + static_cast<int>(threadIdx.x),
                             first + static_cast<int>(threadIdx.x) + kThreads};
      const Place places[] = {place_of(numbers[0]), place_of(numbers[1])};
      cuda::StripTurn<Pass> turns[] = {{arguments_, arguments_.turn, places[0]},
                                       {arguments_, arguments_.turn, places[1]}};
      if (first == 0) await_sums();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (places[i].sequence() != cuda::kNoRow) take_turn(turns[i], places[i], numbers[i]);
      }
    }
    if (tiling_.splits > 1) meet_cluster();  // The others may still be reading this block's sums.
  }

  KEEL_DEVICE void await_sums() const {
    if (tiling_.splits > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  KEEL_DEVICE void take_turn(cuda::StripTurn<Pass>& turn, const Place& place, int strip) const {
    const auto own = [&](int product) -> const float4& {
      return reinterpret_cast<const float4&>(
          shared_.sums[row_of(strip)][product * kUnits + unit_of(strip)]);
    };
    Wide products[Pass::kProducts];
#pragma unroll
    for (int i = 0; i < Pass::kProducts; ++i) products[i] = __builtin_bit_cast(Wide, own(i));
#pragma unroll 4
    for (int other = 1; other < tiling_.splits; ++other) {
      const int block = split_ + other - (split_ + other < tiling_.splits ? 0 : tiling_.splits);
#pragma unroll
      for (int i = 0; i < Pass::kProducts; ++i) {
        products[i] += __builtin_bit_cast(Wide, read_from(block, own(i)));
      }
    }
    turn.take(products, [&](const Wide(&operands)[Pass::kOperands]) {
      char* tile =
          arguments_.next_operands + i64{row_tile_} * tiling_.panels * tiling_.rows * kLineBytes;
#pragma unroll
      for (int i = 0; i < Pass::kOperands; ++i) {
        const u32 byte = (i * tiling_.gate_stride + place.unit()) * sizeof(Element);
        write_terms<Element>(tile + i64{byte / kLineBytes} * tiling_.rows * kLineBytes +
                                 offset_in_panel(row_of(strip), byte % kLineBytes),
                             operands[i].values);
      }
    });
  }

  const PassArguments& arguments_;
  const Tiling& tiling_;
  Shared& shared_ = shared_storage<Shared>();
  int split_;
  int row_tile_;
  int unit_tile_;
  int rows_;  // That exist.
  int first_panel_;
  int panels_;
};

}  // namespace keel::rnn::sm90
