// How a tile's share of dQ leaves a warp.
//
// In a deterministic pass, the tiles of keys add to a strip of queries in the order of their keys.
// A counter for each half of the strip's columns names the last tile that has added, and the
// scheduler tells each tile which one comes before it. Earlier keys are claimed first, so the block
// that is waited for is running.
#pragma once

#include "attention/sm90/kernels/query_scratch.cuh"
#include "attention/sm90/kernels/transfers.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

// What a counter holds after this tile has added. It starts at zero.
KEEL_DEVICE u32 mark_of(const Position& tile) { return tile.key + 1; }

// One of two equal shares of dQ's columns, for two warpgroups that split the product dS K. Each has
// half of the whole panels of K, and half of the last panel if their number is odd.
template <int kWidth>
struct QueryHalf {
  static constexpr int kPanels = ceil_div(kWidth, kPanelColumns);
  static constexpr int kWhole = kPanels / 2 * kPanelColumns;
  static constexpr int kRest = kPanels % 2 * kPanelColumns / 2;

  using Sums = Accumulator<kWhole + kRest>;

  KEEL_DEVICE static auto keys(const auto& tile, int half) {
    auto operand = columns_of(tile, half * (kWhole > 0 ? kWhole : kRest));
    if constexpr (kWhole > 0 && kRest > 0) {
      static_assert(kPanels == 3);
      operand.panel_stride = half == 0 ? 2 * operand.kPanelBytes : operand.kPanelBytes + 2 * kRest;
    }
    return operand;
  }

  // Calls `visit(columns, first column, is the first run)` for each run of neighbouring columns.
  KEEL_DEVICE static void for_each_run(const Sums& sums, int half, auto visit) {
    if constexpr (kWhole > 0) visit(sums.template columns<kWhole>(0), half * kWhole, true);
    if constexpr (kRest > 0) {
      const int first = 2 * kWhole + half * kRest;
      if (kWidth % kPanelColumns == 0 || first < kWidth) {
        visit(sums.template columns<kRest>(kWhole), first, kWhole == 0);
      }
    }
  }
};

// All of dQ's columns, in the same form.
template <int kWidth>
struct WholeQuery {
  using Sums = Accumulator<kWidth>;

  KEEL_DEVICE static void for_each_run(const Sums& sums, int /*half*/, auto visit) {
    visit(sums, 0, true);
  }
};

template <class Operands, class Program, bool kDeterministic>
class QueryGradientWriter {
  static constexpr int kWidth = Operands::kQkWidth;

 public:
  // The only tile of keys that some queries see has their whole dQ. Writing it out at once saves
  // four trips of float32 sums through memory, which would dominate under a very sparse mask.
  template <class Share>
  KEEL_DEVICE void write(const BackwardArguments& arguments, const WorkTile<Program::kPacked>& tile,
                         bool is_only_visitor, int strip, int half, typename Share::Sums& d_query,
                         auto& epilogue) {
    const CallArguments& call = arguments.call;
    const Rows rows = tile.queries(call).moved(strip * kStripRows * Program::kPeriod);
    if (warp_uniform(rows.count <= 0)) return;
    if (is_only_visitor) {
      d_query.scale_rows(arguments.gradient_scale, arguments.gradient_scale);
      Share::for_each_run(d_query, half, [&](const auto& run, int first, bool) {
        store_strip<typename Operands::Element, Program::kPeriod>(arguments.d_query, rows, first,
                                                                  run);
      });
      return;
    }
    const ScratchOfTile<Program::kPacked, Program::kPeriod, kWidth> scratch(
        arguments.scratch, call.program, tile.sequence(call.program), tile.corner.head,
        tile.corner.query);
    if constexpr (kDeterministic) await_turn(scratch.counters(strip) + half, tile);
    Share::for_each_run(d_query, half, [&](const auto& run, int first, bool is_first) {
      const int columns =
          kWidth % kPanelColumns == 0 ? 2 * run.kSize : min(2 * run.kSize, kWidth - first);
      auto* to = scratch.sums(strip) + first / 8;
      if (is_first) {
        epilogue.add(to, run, columns);
      } else {
        add_chunks(to, run, columns);
      }
    });
  }

  // Additions take long to land, so a turn ends only when the next begins, or with its item.
  KEEL_DEVICE void end_turn(const Position& tile) {
    if (!kDeterministic || counter_ == nullptr) return;
    await_landing();
    fence_global_proxy();
    __syncwarp();
    if (elect_one()) write_counter(counter_, mark_of(tile));
    counter_ = nullptr;
  }

 private:
  KEEL_DEVICE void await_turn(u32* counter, const WorkTile<Program::kPacked>& tile) {
    end_turn(tile.corner);
    counter_ = counter;
    while (read_counter(counter_) != tile.predecessor) {
    }
    fence_global_proxy();
  }

  u32* counter_ = nullptr;
};

}  // namespace keel::attention::sm90
