// Matrix products, blocked for the registers. The operands are one tile, and already in the cache.
#if defined(KEEL_BASE_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_BASE_MULTIPLY_INL_H
#undef KEEL_BASE_MULTIPLY_INL_H
#else
#define KEEL_BASE_MULTIPLY_INL_H
#endif

#include <algorithm>

#include "base/cpu/floats-inl.h"
#include "base/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace keel::HWY_NAMESPACE {

// The block's sums, one row of the right factor and one broadcast must fit the registers: 15 of the
// 16 that AVX2 has, or 29 of 32.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = HWY_ARCH_ARM_A64 || kLanes == 16 ? 4 : 2;

// The sums start from zero, so that a long sum over many tiles gathers little rounding error.
template <typename T, int kRows, int kVectors>
HWY_INLINE void multiply_block(const ProductOf<T>& product, int64_t row, int64_t column) {
  VectorOf<T> sums[kRows][kVectors];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Set(kTagOf<T>, 0);
  }

  const auto [left_data, row_step, depth_step] = product.left;
  const T* left = left_data + row * row_step;
  const T* right = product.right.data + column;
  const int64_t right_stride = product.right.stride;
  for (int64_t remaining = product.depth; remaining > 0; --remaining) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const VectorOf<T> factor = hn::Set(kTagOf<T>, left[r * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(factor, load(right + v * kLanesOf<T>), sums[r][v]);
      }
    }
    left += depth_step;
    right += right_stride;
  }

  const MatrixOf<T> result = product.result.from(row, column);
  if (product.accumulate) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const VectorOf<T> scale = product.column_scale
                                    ? load(product.column_scale + column + v * kLanesOf<T>)
                                    : hn::Set(kTagOf<T>, 1);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        sums[r][v] = hn::MulAdd(load(result.row(r) + v * kLanesOf<T>), scale, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(sums[r][v], result.row(r) + v * kLanesOf<T>);
  }
}

// Covers the rows from `row` on, with ever lower blocks.
template <typename T, int kRows, int kVectors>
HWY_NOINLINE void multiply_rows(const ProductOf<T>& product, int64_t row, int64_t column) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_block<T, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewerRows = kRows > 2 ? kRows - 2 : 1;
    if (row < product.rows) multiply_rows<T, kFewerRows, kVectors>(product, row, column);
  }
}

// Covers the columns from `column` on, with ever narrower blocks.
template <typename T, int kVectors>
void multiply_columns(const ProductOf<T>& product, int64_t column) {
  for (; column + (kVectors - 1) * kLanesOf<T> < product.columns;
       column += kVectors * kLanesOf<T>) {
    multiply_rows<T, kBlockRows, kVectors>(product, 0, column);
  }
  if constexpr (kVectors > 1) multiply_columns<T, kVectors - 1>(product, column);
}

template <typename T>
void multiply(const ProductOf<T>& product) {
  multiply_columns<T, kBlockVectors>(product, 0);
}

// Sums kRunDepth terms at a time, which gathers less rounding error.
template <typename T, int64_t kRunDepth>
void multiply_in_runs(const ProductOf<T>& product) {
  ProductOf<T> run = product;
  int64_t remaining = product.depth;
  do {
    run.depth = std::min(remaining, kRunDepth);
    multiply(run);
    run.left.data += run.depth * run.left.depth_step;
    run.right.data = run.right.row(run.depth);
    run.accumulate = true;
    run.column_scale = nullptr;
    remaining -= run.depth;
  } while (remaining > 0);
}

}  // namespace keel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
