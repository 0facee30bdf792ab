// How a tile's share of dQ leaves a warp.
#pragma once

#include "attention/sm90/kernels/query_scratch.cuh"
#include "attention/sm90/kernels/transfers.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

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

template <class Operands, class Program>
KEEL_DEVICE auto scratch_of(const BackwardArguments& arguments,
                            const WorkTile<Program::kPacked>& tile) {
  const ProgramArguments& program = arguments.call.program;
  return ScratchOfTile<Program::kPacked, Program::kPeriod, Operands::kQkWidth>(
      arguments.scratch, program, tile.sequence(program), tile.corner.head, tile.corner.query);
}

// The only tile of keys that some queries see has their whole dQ. Writing it out at once saves four
// trips of float32 sums through memory, which would dominate under a very sparse mask.
template <class Operands, class Program, class Share>
KEEL_DEVICE void write_query_gradient(const BackwardArguments& arguments,
                                      const WorkTile<Program::kPacked>& tile, bool is_only_visitor,
                                      int strip, int half, typename Share::Sums& d_query,
                                      auto& epilogue) {
  constexpr int kWidth = Operands::kQkWidth;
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
  const auto scratch = scratch_of<Operands, Program>(arguments, tile);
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

}  // namespace keel::attention::sm90
