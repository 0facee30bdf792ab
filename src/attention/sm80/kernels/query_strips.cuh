// The small kernels before and after the backward one in 16 bits. A warp takes 16 queries at a
// time.
#pragma once

#include "attention/sm80/kernels/score_gradients.cuh"
#include "attention/sm80/kernels/tiles.cuh"

namespace keel::attention::sm80 {

// dQ while it is being summed, from some strip and column on. A strip lies element by element of an
// Accumulator, so each access of a warp covers one line of the cache.
template <int kWidth>
class QuerySums {
 public:
  KEEL_DEVICE QuerySums(const BackwardArguments& arguments, Row first, int first_column) {
    const int slice = first.batch * arguments.operands.program.heads + first.head;
    const i64 strip = i64{slice} * arguments.strips + u32(first.index) / kStripRows;
    start_ = arguments.query_sums + (strip * kWidth + first_column) * kStripRows + lane_index();
  }

  KEEL_DEVICE void add(int strip, int i, float term) const {
    add_without_waiting(start_ + strip * kWidth * kStripRows + i * kWarpSize, term);
  }

  KEEL_DEVICE float operator[](int i) const { return start_[i * kWarpSize]; }

 private:
  float* start_;
};

// Calls `visit(first query)` in one warp of the grid for each strip.
template <class Visit>
KEEL_DEVICE void for_each_strip(const ProgramArguments& program, Visit visit) {
  const int strips = ceil_div<u32>(program.queries, kStripRows);
  const i64 count = i64{program.batch * program.heads} * strips;
  for_each_in_warps<kSupportThreads>(count, [&](i64 i) {
    const int slice = i / strips;
    visit(Row{slice / program.heads, slice % program.heads,
              int(i - i64{slice} * strips) * kStripRows});
  });
}

// Writes the Statistics. A quad takes a query.
template <class Element, int kWidth, class Program>
KEEL_DEVICE void prepare(const BackwardArguments& arguments) {
  const ProgramArguments& program = arguments.operands.program;
  for_each_strip(program, [&](Row first) {
#pragma unroll 1
    for (int row = lane_index() / 4; row < kStripRows; row += 8) {
      const Row query = first.moved(row);
      const bool exists = query.index < program.queries;
      const auto read = [&](const Matrices& from, int column) {
        const u16* chunk = start_of<u16>(from.tensor, query) + column;
        return exists && column < from.columns ? *reinterpret_cast<const uint4*>(chunk) : uint4{};
      };
      float delta = 0;
#pragma unroll
      for (int across = 0; across < kWidth; across += 4 * kChunkColumns) {
        const int column = across + lane_index() % 4 * kChunkColumns;
        const uint4 output = read(arguments.output, column);
        delta = add_products<Element>(delta, output, read(arguments.d_output, column));
      }
      delta = sum_lanes<4>(delta);
      if (!exists || lane_index() % 4 != 0) continue;
      if (arguments.d_lse.data != nullptr) delta -= *start_of<float>(arguments.d_lse, query);
      const i64 index = index_of(program, query);
      arguments.statistics[index] =
          summarise<Program>(arguments.lse[index], arguments.lse_residual[index], delta);
    }
  });
}

// Scales and rounds dQ, and puts it in order.
template <class Element, int kWidth>
KEEL_DEVICE void finish(const BackwardArguments& arguments) {
  for_each_strip(arguments.operands.program, [&](Row first) {
#pragma unroll 1
    for (int column = 0; column < arguments.d_query.columns; column += kPanelColumns) {
      const QuerySums<kWidth> sums(arguments, first, column);
      Accumulator<kPanelColumns> d_query;
#pragma unroll
      for (int i = 0; i < d_query.kSize; ++i) d_query[i] = sums[i] * arguments.gradient_scale;
      store_strip<Element>(arguments.d_query, first, column, d_query);
    }
  });
}

}  // namespace keel::attention::sm80
