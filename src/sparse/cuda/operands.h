// Tensors as the kernels of every GPU take them.
#pragma once

#include <cstdint>

#include "keel/sparse.h"
#include "runtime/call_stream.h"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

struct Shape {
  int64_t tokens = 0;
  int64_t features = 0;
  int64_t columns = 0;
};

inline Shape shape_of(const Linear& linear, const TensorView& output) {
  return {output.sizes[0], output.sizes[1], linear.input.sizes[1]};
}

Matrix matrix(const TensorView& tensor);

// The positions, with a row for each step.
Matrix steps_of(const TensorView& meta);

Format format_of(DType dtype);
Scaling scaling_of(const Linear& linear);

bool is_aligned(const void* data);

// Whether each row is contiguous and starts a chunk.
bool has_aligned_rows(const TensorView& tensor);

// Scratch memory for a matrix of bytes with aligned rows.
TensorView scratch_rows(int64_t rows, int64_t columns, const runtime::CallStream& stream);

// `bytes`, or a copy whose rows are aligned.
TensorView with_aligned_rows(const TensorView& bytes, const runtime::CallStream& stream);

// The same, where a row's last chunk may be read whole and is padded with zeros.
TensorView in_whole_chunks(const TensorView& bytes, const runtime::CallStream& stream);

// The values have aligned rows, and the positions are contiguous and aligned.
PackedWeight aligned(const PackedWeight& packed, const runtime::CallStream& stream);

}  // namespace keel::sparse::cuda
