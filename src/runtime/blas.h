// Plain dense products, by the cuBLASLt that the process has, which is opened on first use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "keel/tensor.h"
#include "runtime/launch.h"

namespace keel::runtime {

// What cuBLASLt's kernels for Hopper ask for.
inline constexpr size_t kProductWorkspaceBytes = size_t{32} << 20;

// A row-major matrix in memory, which a product may read as its transpose.
struct DenseOperand {
  const void* data = nullptr;
  int64_t row_stride = 0;
  bool transposed = false;
};

// result (rows x columns) = left (rows x terms) right (terms x columns). Sums are at least float32.
struct DenseProduct {
  DType dtype = DType::kFloat32;
  bool tf32 = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t terms = 0;
  DenseOperand left;
  DenseOperand right;
  void* result = nullptr;
  int64_t result_stride = 0;
};

// No size may be zero. The same operands give the same bits.
void multiply(const DenseProduct& product, void* workspace, const Stream& stream);

}  // namespace keel::runtime
