// The small kernels before and after the backward one in 16 bits. A block takes a tile of queries,
// and each of its warps a strip.
#pragma once

#include "attention/sm80/kernels/tiles.cuh"

namespace keel::attention::sm80 {

// dQ while it is being summed, from some strip and column on. Each run of 8 rows lies element by
// element of an Accumulator, so an access of a warp covers one line of the cache, or two halves.
template <int kWidth, bool kPacked>
class QuerySums {
  using Layout = Accumulator<kWidth>;

 public:
  KEEL_DEVICE QuerySums(const BackwardArguments& arguments, const Sequence& sequence, int head,
                        int query, int first_column)
      : rows_(sequence.queries - query - Layout::first_row()) {
    const u32 row = sequence.first_query + query + Layout::first_row();
    const i64 run =
        i64{slice_of<kPacked>(arguments.call.program, sequence, head)} * arguments.sum_rows +
        row / 8 * 8;
    start_ =
        arguments.query_sums + run * kWidth + first_column * 8 + (row % 8 * 4 + lane_index() % 4);
  }

  // The rows past a packed sequence's end are the next one's.
  KEEL_DEVICE void add(int strip, int i, float term) const {
    if (kPacked && strip * kStripRows + Layout::row_offset(i) >= rows_) return;
    add_without_waiting(start_ + strip * kStripRows * kWidth + offset_of(i), term);
  }

  KEEL_DEVICE float operator[](int i) const { return start_[offset_of(i)]; }

 private:
  KEEL_DEVICE static constexpr int offset_of(int i) {
    return Layout::row_offset(i) * kWidth + (i / 4 * 2 + i % 2) * kWarpSize;
  }

  float* start_;
  int rows_;
};

// Writes the Statistics.
template <class Operands, class Program>
KEEL_DEVICE void prepare(const BackwardArguments& arguments, u32 item) {
  const ProgramArguments& program = arguments.call.program;
  const SupportStrip<Program::kPacked> strip(arguments.call, item);
  if (strip.rows.count <= 0) return;
  summarise_strip<typename Operands::Element, Operands::kValueWidth, Program>(
      arguments.saved, arguments.call, strip.rows, [&](int row, const Statistics& statistics) {
        if (row < strip.rows.count) {
          arguments.statistics[index_of(program, strip.rows) + row] = statistics;
        }
      });
}

// Scales and rounds dQ, and puts it in order.
template <class Operands, bool kPacked>
KEEL_DEVICE void finish(const BackwardArguments& arguments, u32 item) {
  const SupportStrip<kPacked> strip(arguments.call, item);
  if (strip.rows.count <= 0) return;
  const float scale = poisoned<kPacked>(arguments.gradient_scale, strip.sequence);
  constexpr int kColumns = Operands::kQkWidth % kPanelColumns == 0 ? kPanelColumns : 32;
#pragma unroll 1
  for (int column = 0; column < arguments.d_query.columns; column += kColumns) {
    const QuerySums<Operands::kQkWidth, kPacked> sums(arguments, strip.sequence, strip.rows.head,
                                                      strip.query, column);
    Accumulator<kColumns> d_query;
#pragma unroll
    for (int i = 0; i < d_query.kSize; ++i) d_query[i] = sums[i] * scale;
    store_strip<typename Operands::Element>(arguments.d_query, strip.rows, column, d_query);
  }
}

}  // namespace keel::attention::sm80
