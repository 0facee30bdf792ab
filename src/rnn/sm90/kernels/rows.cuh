// The loop for large batches. A thread block takes 32 sequences through time with all their units,
// so the state never leaves it, and blocks never wait for each other. The weights pass through it
// once for each step.
//
// Three roles run side by side, joined by three pipelines:
//
//   loader   --weights-->   multiplier   --sums-->   cell   --operands-->   multiplier
//
// Going forward, the cell works on one piece's sums while the next piece is multiplied. Going
// backward, one piece's gradients are multiplied while the cell works on the next piece.
#pragma once

#include "device/tma.cuh"
#include "rnn/cuda/kernels/backward.cuh"
#include "rnn/cuda/kernels/forward.cuh"
#include "rnn/sm90/kernels/product.cuh"
#include "rnn/sm90/rows_arguments.h"

namespace keel::rnn::sm90 {

// `Pass` is a cuda::Forward or a cuda::Backward.
template <class Pass, RowsTiling kTiling>
class Rows {
  using PassArguments = RowsArguments<typename Pass::PassTensors>;

 public:
  KEEL_DEVICE static void run(const PassArguments& arguments) {
    const Rows block(arguments);
    if (threadIdx.x == 0) {
      block.shared_.weights_ring.init(kWarpsPerGroup);
      block.shared_.sums_ring.init(kCellWarps, kWarpsPerGroup);
      block.shared_.operands_ring.init(kWarpsPerGroup, kCellWarps);
      fence_async_proxy();
    }
    __syncthreads();

    const int warp = warp_index();
    if (warp < kCellWarps) {
      grow_registers<168>();
      block.run_cells();
    } else if (warp < kCellWarps + kWarpsPerGroup) {
      grow_registers<144>();
      kIsForward ? block.multiply_forward() : block.multiply_backward();
    } else {
      shrink_registers<32>();
      if (warp == kCellWarps + kWarpsPerGroup && elect_one()) block.load();
    }
  }

 private:
  using Place = Pass::Place;
  using Element = Place::Element;
  using Wide = Place::Wide;
  using Operand = SharedTile<kPieceSide, kPanelColumns>;
  using Sums = Accumulator<kPieceSide>[kTiling.stage_lines() / kGroupRows];  // Of one tile.

  static constexpr bool kIsForward = Pass::kIsForward;
  static constexpr int kPieces = kTiling.pieces();
  static constexpr int kCellThreads = kCellWarps * kWarpSize;
  static constexpr int kRowStrips = kPieceSide / kStripWidth;
  static constexpr int kPiecesAhead = 4;  // Enough to hide the latency of device memory.

  struct Shared {
    SharedTile<kTiling.stage_lines(), kPanelColumns> weights[kTiling.stages()];
    Operand operands[2][kTiling.operand_panels()];
    float sums[kTiling.sum_buffers()][kPieceSide][kTiling.sum_pitch()];
    Wide carried[kPieces][kCellThreads];
    alignas(Wide) float biases[kTiling.bias_rows()][4][kTiling.units()];
    Pipeline<kTiling.stages()> weights_ring;
    Pipeline<kTiling.sum_buffers()> sums_ring;
    Pipeline<2> operands_ring;
  };
  static_assert(sizeof(Shared) <= kTiling.shared_bytes());

  KEEL_DEVICE explicit Rows(const PassArguments& arguments)
      : arguments_(arguments),
        turns_(arguments.lengths != nullptr ? arguments.lengths[blockIdx.x * kPieceSide]
                                            : arguments.steps) {}

  // Counts the uses of the weights' ring, modulo its two phases.
  KEEL_DEVICE static u32 after(u32 use) { return use + 1 == 2 * kTiling.stages() ? 0 : use + 1; }

  KEEL_DEVICE void load() const {
    using Panel = u8[kTiling.tile_lines() * kLineBytes];
    u32 use = 0;
    for (int turn = 0; turn < turns_; ++turn) {
#pragma unroll 1
      for (u32 i = 0; i < kTiling.tiles() * kTiling.panels(); ++i, use = after(use)) {
        Barrier& done = shared_.weights_ring.acquire(use);
        done.arrive_expecting(sizeof(Panel));
        load_bytes(reinterpret_cast<Panel&>(shared_.weights[shared_.weights_ring.stage(use)]),
                   arguments_.weights + kTiling.panel_at(i) * sizeof(Panel), done);
      }
    }
  }

  // Takes the weights' stages in order, and frees each as soon as the tensor cores have left it.
  class Multiplier {
   public:
    KEEL_DEVICE explicit Multiplier(Shared& shared) : shared_(shared) {}

    KEEL_DEVICE void add(Sums& sums, const Operand& operand, bool is_first) {
      auto& ring = shared_.weights_ring;
      ring.wait(use_);
      start_adding_panels<Element>(sums, shared_.weights[ring.stage(use_)], 0, operand);
      finish<1>();
      if (!is_first) ring.release_as_warp(previous_);
      previous_ = use_;
      use_ = after(use_);
    }

    KEEL_DEVICE void drain() {
      finish<0>();
      shared_.weights_ring.release_as_warp(previous_);
    }

   private:
    Shared& shared_;
    u32 use_ = 0;
    u32 previous_ = 0;
  };

  // The fence is on this side, since on the cell's it would wait for the loads that are under way.
  KEEL_DEVICE void await_operands(u32 use) const {
    shared_.operands_ring.wait(use);
    fence_async_proxy();
  }

  KEEL_DEVICE void multiply_forward() const {
    Multiplier multiplier(shared_);
    for (u32 turn = 0; turn < turns_; ++turn) {
      await_operands(turn);
#pragma unroll 1
      for (int piece = 0; piece < kPieces; ++piece) {
        Sums sums[1]{};
#pragma unroll
        for (int panel = 0; panel < kTiling.operand_panels(); ++panel) {
          multiplier.add(sums[0], shared_.operands[turn % 2][panel], panel == 0);
        }
        multiplier.drain();
        hand_over(sums, turn * kPieces + piece);
      }
      shared_.operands_ring.release_as_warp(turn);
    }
  }

  KEEL_DEVICE void multiply_backward() const {
    Multiplier multiplier(shared_);
    u32 use = 0;
    for (u32 round = 0; round < turns_; ++round) {
      Sums sums[kTiling.tiles()]{};
#pragma unroll 1
      for (int panel = 0; panel < kTiling.unit_panels(); ++panel, ++use) {
        await_operands(use);
#pragma unroll
        for (int i = 0; i < kTiling.operand_panels() * kTiling.tiles(); ++i) {
          multiplier.add(sums[i % kTiling.tiles()], shared_.operands[use % 2][i / kTiling.tiles()],
                         i == 0);
        }
        multiplier.drain();
        shared_.operands_ring.release_as_warp(use);
      }
      hand_over(sums, round);
    }
  }

  // The product has a line for each of the weights', so this transposes it.
  template <int kTiles>
  KEEL_DEVICE void hand_over(Sums (&tiles)[kTiles], u32 use) const {
    Barrier& done = shared_.sums_ring.acquire(use);
    auto& to = shared_.sums[shared_.sums_ring.stage(use)];
    int line = threadIdx.x / kWarpSize % kWarpsPerGroup * kWarpRows + lane_index() / 4;
#pragma unroll
    for (Sums& tile : tiles) {
#pragma unroll
      for (auto& sums : tile) {
        detail::pin(sums);
#pragma unroll
        for (int i = 0; i < sums.kSize; ++i) {
          to[sums.first_column() + sums.column_offset(i)][line + sums.row_offset(i)] = sums[i];
        }
        line += kGroupRows;
      }
    }
    __syncwarp();
    if (elect_one()) done.arrive();
  }

  // The cell goes through the pieces of one round after another. There is one more round than
  // turns, for the initial state.
  struct Position {
    int round;
    int piece;

    KEEL_DEVICE Position moved(int pieces) const {
      const u32 sum = piece + pieces;
      return {round + static_cast<int>(sum / kPieces), static_cast<int>(sum % kPieces)};
    }
  };

  KEEL_DEVICE int turn_of(Position at) const {
    return kIsForward ? at.round - 1 : turns_ - 1 - at.round;
  }
  KEEL_DEVICE static int row() { return threadIdx.x / kRowStrips; }
  KEEL_DEVICE static int unit_in_piece() { return threadIdx.x % kRowStrips * kStripWidth; }
  KEEL_DEVICE static int unit_of(Position at) { return at.piece * kPieceSide + unit_in_piece(); }

  KEEL_DEVICE Wide& biases_at(int row, int slot, int unit) const {
    return reinterpret_cast<Wide&>(shared_.biases[row][slot][unit]);
  }

  KEEL_DEVICE void prepare_biases() const {
    if (const int unit = threadIdx.x * kStripWidth; unit < kTiling.units()) {
      if constexpr (kIsForward) {
        const auto biases = Pass::load_biases(arguments_, {arguments_, 0, unit, kTiling.hidden});
#pragma unroll
        for (int slot = 0; slot < Pass::Cell::kSlots; ++slot)
          biases_at(0, slot, unit) = biases.slots[slot];
      } else {
        for (int i = 0; i < 4 * kCellWarps; ++i) biases_at(i / 4, i % 4, unit) = {};
      }
    }
    NamedBarrier{1, kCellThreads}.sync();
  }

  KEEL_DEVICE Pass pass_for(const Place& strip) const {
    if constexpr (kIsForward) {
      typename Pass::Biases biases;
#pragma unroll
      for (int slot = 0; slot < Pass::Cell::kSlots; ++slot)
        biases.slots[slot] = biases_at(0, slot, strip.unit());
      return {arguments_, strip, biases};
    } else {
      return {arguments_, strip};
    }
  }

  KEEL_DEVICE void run_cells() const {
    prepare_biases();
    const Place first(arguments_, static_cast<int>(blockIdx.x) * kPieceSide + row(),
                      unit_in_piece(), kTiling.hidden);
    const auto place_of = [&](Position at) { return first.moved(at.piece * kPieceSide); };
    auto next = Pass::gather(arguments_, place_of({}), turn_of({}));
#pragma unroll 1
    for (Position at{}; at.round <= turns_; at = at.moved(1)) {
      const Place strip = place_of(at);
      Pass pass = pass_for(strip);
      const auto inputs = next;
      Pass::prefetch(arguments_, place_of(at.moved(kPiecesAhead)), turn_of(at.moved(kPiecesAhead)));
      next = Pass::gather(arguments_, place_of(at.moved(1)), turn_of(at.moved(1)));

      Wide products[Pass::kProducts]{};
      Wide& carried = shared_.carried[at.piece][threadIdx.x];
      if (at.round > 0) {
        pass.carried = carried;
        receive(products, at);
      }
      const auto publish = [&](const Wide(&operands)[Pass::kOperands]) { send(operands, at); };
      if (turn_of(at) >= 0) {
        pass.advance(turn_of(at), inputs, products, publish);
        if constexpr (!kIsForward) add_to_biases(pass.gradients, at);
      } else if constexpr (kIsForward) {
        pass.start(publish);
      } else {
        pass.finish(products[0]);
      }
      carried = pass.carried;
    }
    if constexpr (!kIsForward) write_biases();
  }

  KEEL_DEVICE void receive(Wide (&products)[Pass::kProducts], Position at) const {
    const u32 use = kIsForward ? (at.round - 1U) * kPieces + at.piece : at.round - 1U;
    if (kIsForward || at.piece == 0) shared_.sums_ring.wait(use);
    const float* sums = shared_.sums[shared_.sums_ring.stage(use)][row()];
#pragma unroll
    for (int i = 0; i < Pass::kProducts; ++i) {
      const int line = kIsForward ? i * kPieceSide + unit_in_piece() : unit_of(at);
      products[i] = *reinterpret_cast<const Wide*>(sums + line);
    }
    if (kIsForward || at.piece + 1 == kPieces) shared_.sums_ring.release_as_warp(use);
  }

  KEEL_DEVICE void send(const Wide (&operands)[Pass::kOperands], Position at) const {
    constexpr u32 kPiecesPerUse = kIsForward ? kPieces : kPieces / kTiling.unit_panels();
    const u32 use = at.round * (kPieces / kPiecesPerUse) + at.piece / kPiecesPerUse;
    if (at.piece % kPiecesPerUse == 0) shared_.operands_ring.acquire(use);
    const u32 byte = unit_of(at) * sizeof(Element);
#pragma unroll
    for (int i = 0; i < Pass::kOperands; ++i) {
      Operand& panel = shared_.operands[use % 2][kIsForward ? byte / kLineBytes : i];
      write_terms<Element>(
          reinterpret_cast<char*>(&panel) + offset_in_panel(row(), byte % kLineBytes),
          operands[i].values);
    }
    if ((at.piece + 1) % kPiecesPerUse != 0) return;
    __syncwarp();
    if (elect_one()) shared_.operands_ring.full(use).arrive();
  }

  // Sums over the warp's four rows. At each exchange a lane hands its partner half of what it
  // holds, so it ends with one slot.
  template <int kSlots>
  KEEL_DEVICE void add_to_biases(const Wide (&gradients)[kSlots], Position at) const {
    const auto fold = [](float first, float second, int apart) {
      const bool keeps_second = (lane_index() & apart) != 0;
      return (keeps_second ? second : first) +
             __shfl_xor_sync(kAllLanes, keeps_second ? first : second, apart);
    };
    Wide sum;
#pragma unroll
    for (int i = 0; i < kStripWidth; ++i) {
      const auto of = [&](int slot) { return slot < kSlots ? gradients[slot % kSlots][i] : 0; };
      sum[i] =
          fold(fold(of(0), of(2), 2 * kRowStrips), fold(of(1), of(3), 2 * kRowStrips), kRowStrips);
    }
    biases_at(threadIdx.x / kWarpSize, lane_index() / kRowStrips, unit_of(at)) += sum;
  }

  KEEL_DEVICE void write_biases() const {
    if (arguments_.bias_sums == nullptr) return;
    constexpr int kColumns = Pass::Cell::kSlots * kTiling.hidden;
    NamedBarrier{1, kCellThreads}.sync();
    for (int column = threadIdx.x; column < kColumns; column += kCellThreads) {
      float sum = 0;
      for (const auto& warp : shared_.biases) {
        sum += warp[column / kTiling.hidden][column % kTiling.hidden];
      }
      arguments_.bias_sums[i64{blockIdx.x} * kColumns + column] = sum;
    }
  }

  const PassArguments& arguments_;
  Shared& shared_ = shared_storage<Shared>();
  int turns_;
};

}  // namespace keel::rnn::sm90
