// A plain float32 product, for those outside the time loop that cuBLASLt does not get. Where there
// are few tiles of results, thread blocks share the terms, and a second kernel adds their sums.
#pragma once

#include "rnn/sm80/kernels/panels.cuh"

namespace keel::rnn::sm80 {

template <bool kTermsAreNeighbours, bool kAligned>
struct MatrixPanel : LinePanel<float, kAligned> {
  KEEL_DEVICE void start(const Factor& factor, i64 first_line, i64 first_term, i64 terms) {
    const auto line_at = [&](int line) {
      return first_line + line < factor.lines ? factor.data + (first_line + line) * factor.stride
                                              : nullptr;
    };
    this->start_filling(line_at, first_term, terms);
  }
};

template <bool kAligned>
struct MatrixPanel<false, kAligned> : TermPanel<kAligned> {
  KEEL_DEVICE void start(const Factor& factor, i64 first_line, i64 first_term, i64 terms) {
    this->start_filling(factor.data + first_term * factor.stride + first_line, factor.stride,
                        factor.lines - first_line, terms - first_term);
  }
};

template <class Arithmetic, class Left, class Right>
KEEL_DEVICE void multiply(const ProductArguments& arguments) {
  using Product = PanelProduct<Arithmetic, Left, Right>;
  const u32 column_tiles = ceil_div(arguments.right.lines, kPanelLines);
  const u32 tiles = gridDim.x / arguments.splits;
  const i64 split = blockIdx.x / tiles;
  const i64 first_row = i64{blockIdx.x % tiles / column_tiles} * kPanelLines;
  const i64 first_column = i64{blockIdx.x % column_tiles} * kPanelLines;
  const i64 panels = ceil_div(arguments.terms, Left::kTerms);
  const i64 first_panel = panels * split / arguments.splits;

  Product product;
  const auto fill = [&](Product::Stage& stage, int index) {
    const i64 first_term = (first_panel + index) * Left::kTerms;
    stage.left.start(arguments.left, first_row, first_term, arguments.terms);
    stage.right.start(arguments.right, first_column, first_term, arguments.terms);
  };
  Product::stream(static_cast<int>(panels * (split + 1) / arguments.splits - first_panel), fill,
                  [&](const Product::Stage& stage, int) { product.add(stage); });

  const bool is_partial = arguments.splits > 1;
  const i64 stride = is_partial ? arguments.right.lines : arguments.result_stride;
  float* result = is_partial ? arguments.partial_sums + split * arguments.left.lines * stride
                             : arguments.result;
  const bool has_pairs = arguments.right.lines % 2 == 0 && stride % 2 == 0 &&
                         reinterpret_cast<u64>(result) % sizeof(float2) == 0;
#pragma unroll
  for (int i = 0; i < Product::kRowTiles * Product::kColumnTiles * 4; ++i) {
    const int row_tile = i / 4 / Product::kColumnTiles;
    const int column_tile = i / 4 % Product::kColumnTiles;
    const auto* pair = product.sums[row_tile][column_tile].halves[i % 2] + (i & 2);
    const i64 row = first_row + (product.first_row_tile() + row_tile) * kPatchSide +
                    lane_index() / 4 + (i & 2) * 4;
    const i64 column = first_column + (product.first_column_tile() + column_tile) * kPatchSide +
                       i % 2 * 8 + lane_index() % 4 * 2;
    const u32 words[2] = {__float_as_uint(static_cast<float>(pair[0])),
                          __float_as_uint(static_cast<float>(pair[1]))};
    const bool exists = row < arguments.left.lines && column < arguments.right.lines;
    float* to = result + row * stride + column;
    store_if<8>(exists && has_pairs, to, words);
    store_if<4>(exists && !has_pairs, to, words);
    store_if<4>(exists && !has_pairs && column + 1 < arguments.right.lines, to + 1, words + 1);
  }
}

KEEL_DEVICE void add_partial_sums(const ProductArguments& arguments) {
  const i64 columns = arguments.right.lines;
  const i64 size = arguments.left.lines * columns;
  const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= size) return;
  float sum = 0;
  for (int split = 0; split < arguments.splits; ++split) {
    sum += arguments.partial_sums[split * size + index];
  }
  arguments.result[index / columns * arguments.result_stride + index % columns] = sum;
}

}  // namespace keel::rnn::sm80
