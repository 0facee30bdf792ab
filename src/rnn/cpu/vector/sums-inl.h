// Sums of matrices, and products with too few rows to repay packing the right factor.
#if defined(KEEL_RNN_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_RNN_SUMS_INL_H
#undef KEEL_RNN_SUMS_INL_H
#else
#define KEEL_RNN_SUMS_INL_H
#endif

#include <algorithm>

#include "base/arithmetic.h"
#include "base/cpu/floats-inl.h"
#include "base/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace keel::rnn::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

template <typename Real>
void add(MatrixOf<Real> source, int64_t rows, int64_t columns, MatrixOf<Real> target) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanesOf<Real>) {
      Real* sum = target.row(row) + column;
      store(hn::Add(load(sum), load(source.row(row) + column)), sum);
    }
  }
}

// Adds the dot products of `left` with kCount rows of `right` to `result`.
template <typename Real, int kCount>
HWY_INLINE void add_dots(const Real* left, MatrixOf<Real> right, int64_t depth, Real* result) {
  VectorOf<Real> sums[kCount];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) sums[i] = hn::Zero(kTagOf<Real>);
  const int64_t vectorised = depth / kLanesOf<Real> * kLanesOf<Real>;
  for (int64_t k = 0; k < vectorised; k += kLanesOf<Real>) {
    const auto factor = load(left + k);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) sums[i] = hn::MulAdd(factor, load(right.row(i) + k), sums[i]);
  }
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    Real sum = sum_of_lanes(sums[i]);
    for (int64_t k = vectorised; k < depth; ++k) sum += left[k] * right.row(i)[k];
    result[i] += sum;
  }
}

// The left factor's rows must be contiguous.
template <typename Real>
void multiply_by_rows(const ProductOf<Real>& product) {
  constexpr int kAtOnce = 4;  // Hides the latency of the additions.
  for (int64_t row = 0; row < product.rows && !product.accumulate; ++row) {
    std::fill_n(product.result.row(row), round_up(product.columns, kLanesOf<Real>), 0);
  }
  for (int64_t column = 0; column < product.columns;) {
    const bool is_full = column + kAtOnce <= product.columns;
    const MatrixOf<Real> right = product.right.from(column, 0);
    for (int64_t row = 0; row < product.rows; ++row) {
      const Real* left = product.left.data + row * product.left.row_step;
      Real* result = product.result.row(row) + column;
      if (is_full) {
        add_dots<Real, kAtOnce>(left, right, product.depth, result);
      } else {
        add_dots<Real, 1>(left, right, product.depth, result);
      }
    }
    column += is_full ? kAtOnce : 1;
  }
}

}  // namespace keel::rnn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
