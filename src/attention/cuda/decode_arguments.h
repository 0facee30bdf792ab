// What the host and the decoding kernels agree on. NVRTC compiles this too.
#pragma once

#include "attention/cuda/arguments.h"

namespace keel::attention::cuda {

// A tile is one mma.sync wide and high. Its rows are the queries of all the heads that share a key
// head, ordered by query and then by head.
inline constexpr int kDecodeTile = 16;

inline constexpr int kDecodeThreads = 128;  // Of the kernels that use no tensor cores.

// Each warp of a block has a ring of tiles of keys and values.
struct DecodeRings {
  int warps;
  int stages;

  constexpr int threads() const { return 32 * warps; }

  // The stages and the queries, and a little for the stages' key numbers.
  constexpr int shared_bytes(int dim) const {
    return (warps * stages * 2 + 1) * kDecodeTile * dim * 2 + 1024;
  }
};

// Of int32 or int64, in one or two dimensions.
struct IndexTensor {
  const void* data;
  long long strides[2];
  bool is_wide;
};

// A row's softmax over some of the keys.
struct alignas(8) PartialSoftmax {
  float max;
  float sum;  // Of exp(score - max).
};

// Where results go. The rows of the LSE, [batch, heads, queries], number those of the others.
struct DecodeResults {
  StridedTensor output;
  float* lse;
  float* lse_residual;  // May be null.
  int heads;
  int queries;
  int value_dim;
  int splits;
  // With several splits, [rows, splits] and [rows, splits, value_dim].
  PartialSoftmax* softmaxes;
  float* sums;
};

struct DecodeArguments {
  StridedTensor query, key, value;
  IndexTensor lengths;     // Without data, every sequence fills the cache and starts at query 0.
  IndexTensor page_table;  // Without data, sequence b is page b.
  unsigned pages;
  int page_size;
  int key_heads;
  int group;      // Heads for each key head.
  int row_tiles;  // For each key head.
  int head_dim;
  float scale;
  DecodeResults results;
  ProgramArguments program;  // Its queries are positions, and its keys the capacity.
};

}  // namespace keel::attention::cuda
