// Tensors as the kernels of every GPU take them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "keel/sparse.h"
#include "runtime/call_stream.h"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::cuda {

struct Shape {
  int64_t tokens = 0;
  int64_t features = 0;  // Of one group.
  int64_t columns = 0;
  int64_t groups = 1;

  // Each group but one may end in a tile that has a single token.
  int64_t most_tiles(int64_t tile_tokens) const {
    const int64_t ragged = std::min(groups, tokens) - 1;
    return ragged + ceil_div(tokens - ragged, tile_tokens);
  }

  // If each token goes to a random group.
  int64_t likely_tiles(int64_t tile_tokens) const;
};

inline Shape shape_of(const Linear& linear, const TensorView& output) {
  return {output.sizes[0], output.sizes[1], linear.input.sizes[1],
          linear.offsets ? linear.offsets->sizes[0] : 1};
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

// Starts the kernel that lists the tiles of a grouped product. Wrong offsets give none, and NaN.
TileList list_tiles(const Linear& linear, const TensorView& output, int tile_tokens,
                    const runtime::CallStream& stream);

}  // namespace keel::sparse::cuda
