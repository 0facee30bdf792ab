#include "rnn/cpu/weights.h"

#include <algorithm>
#include <utility>

namespace keel::rnn::cpu {
namespace {

// Up to here, as in a rollout's single step, transposing a weight costs more than it saves. A wide
// weight's copy is too large for the cache, and its dot products are long enough to be efficient.
constexpr int64_t few_rows(int64_t depth) { return std::max<int64_t>(8, depth / 16); }

}  // namespace

template <typename Real>
Weights<Real>::Weights(const std::optional<TensorView>& weight, int gates, Use use,
                       int64_t left_rows, const Schedule& schedule)
    : source_(weight) {
  if (!weight || left_rows == 0) return;
  depth_ = weight->sizes[0] / gates;
  columns_ = weight->sizes[1];
  if (use == Use::kTransposed) std::swap(depth_, columns_);
  if (use == Use::kTransposed && left_rows <= few_rows(depth_) && source_.is_real()) return;

  const int64_t width = kernels_.panel_columns;
  const int64_t size = checked_product({gates, round_up(columns_, width), depth_});
  panels_.emplace(size);
  // Either way, a task reads a few whole rows of the weight.
  const int64_t rows = use == Use::kAsIs ? depth_ : columns_;
  const int64_t parts = ceil_div(rows, width);
  schedule.for_each(gates * parts, static_cast<double>(size) * kCopyCost, [&](int64_t task) {
    const Range part = part_of(rows, width, task % parts);
    use == Use::kAsIs ? pack(task / parts, part) : pack_transposed(task / parts, part);
  });
}

template <typename Real>
MatrixOf<Real> Weights<Real>::panel(int gate, int64_t column) const {
  const int64_t width = kernels_.panel_columns;
  return {panels_->data() + (gate * round_up(columns_, width) + column) * depth_, width};
}

template <typename Real>
void Weights<Real>::pack(int gate, Range rows) const {
  for (int64_t index = 0; index * kernels_.panel_columns < columns_; ++index) {
    const Range columns = part_of(columns_, kernels_.panel_columns, index);
    source_.read(Tile{rows, columns}.moved(gate * depth_),
                 panel(gate, columns.first).from(rows.first, 0));
  }
}

template <typename Real>
void Weights<Real>::pack_transposed(int gate, Range columns) const {
  const MatrixOf<Real> target = panel(gate, columns.first);
  clear(target, {{0, depth_}, columns}, columns.count);
  const Tile tile{{gate * columns_ + columns.first, columns.count}, {0, depth_}};
  if (source_.is_real()) {
    kernels_.transpose(source_.in_place(tile), columns.count, depth_, target);
  } else {
    const Scratch<Real> widened(columns.count, depth_);
    source_.read(tile, widened.at(0));
    kernels_.transpose(widened.at(0), columns.count, depth_, target);
  }
}

template <typename Real>
void Weights<Real>::multiply(MatrixOf<Real> left, int gate, Tile tile, MatrixOf<Real> result,
                             bool accumulate) const {
  ProductOf<Real> product{as_is(left),        {},     result,    tile.rows.count,
                          tile.columns.count, depth_, accumulate};
  if (!panels_) {
    product.right = source_.in_place({{gate * columns_ + tile.columns.first}, {}});
    return kernels_.multiply_by_rows(product);
  }
  for (int64_t done = 0; done < tile.columns.count; done += kernels_.panel_columns) {
    product.right = panel(gate, tile.columns.first + done);
    product.result = result.from(0, done);
    product.columns = std::min(kernels_.panel_columns, tile.columns.count - done);
    kernels_.multiply(product);
  }
}

template class Weights<float>;
template class Weights<double>;

}  // namespace keel::rnn::cpu
