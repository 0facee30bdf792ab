// What the shared vector kernels work on: matrices in scratch memory, and rows of tensors.
#pragma once

#include <cstdint>

#include "keel/tensor.h"

namespace keel {

// Floats in the widest vector. Rows in scratch memory are padded to a multiple of it.
inline constexpr int kMaxLanes = 16;

// Its rows are contiguous.
template <typename T>
struct MatrixOf {
  T* data = nullptr;
  int64_t stride = 0;

  T* row(int64_t index) const { return data + index * stride; }
  MatrixOf from(int64_t first_row, int64_t column) const {
    return {row(first_row) + column, stride};
  }
};

// The left side of a product. Its elements are broadcast, so any layout will do.
template <typename T>
struct LeftFactorOf {
  const T* data = nullptr;
  int64_t row_step = 0;
  int64_t depth_step = 0;
};

template <typename T>
LeftFactorOf<T> as_is(MatrixOf<T> matrix) {
  return {matrix.data, matrix.stride, 1};
}

template <typename T>
LeftFactorOf<T> transposed(MatrixOf<T> matrix) {
  return {matrix.data, 1, matrix.stride};
}

// result = left * right, plus what `result` held if `accumulate` is set.
template <typename T>
struct ProductOf {
  LeftFactorOf<T> left;  // [rows, depth]
  MatrixOf<T> right;     // [depth, columns]
  MatrixOf<T> result;    // [rows, columns]
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool accumulate = false;
  const T* column_scale = nullptr;  // Optional; multiplies what `result` held.
};

// Part of a caller's tensor, in float32, bfloat16 or float16.
struct TensorRows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

inline TensorRows single_row(void* data, DType dtype, int64_t columns, int64_t stride) {
  return {.data = data, .dtype = dtype, .rows = 1, .columns = columns, .column_stride = stride};
}

}  // namespace keel
