// What the host and the decoding kernels agree on. NVRTC compiles this too.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/tensor_map.h"

namespace keel::attention::cuda {

// A tile is one mma.sync wide and high. Its rows are the queries of all the heads that share a key
// head, ordered by query and then by head.
inline constexpr int kDecodeTile = 16;

inline constexpr int kDecodeThreads = 128;  // Of the kernels that use no tensor cores.

// For a latent cache on Hopper a tile is one wgmma high, and a block has a multiprocessor to
// itself.
inline constexpr int kLatentTile = 64;
inline constexpr int kFewestLatentBoxRows = 16;
inline constexpr int kLatentThreads = 256;
inline constexpr int kLatentSharedBytes = 227 * 1024;

// Each warp of a block has a ring of tiles of keys and values.
struct DecodeRings {
  int warps;
  int stages;

  constexpr int threads() const { return 32 * warps; }

  // The stages with their keys' numbers, and the queries with their scales.
  constexpr int shared_bytes(int qk_width, int value_width, int cache_bytes) const {
    return (warps * stages * ((qk_width + value_width) * cache_bytes + 4) + qk_width * 2 + 4) *
           kDecodeTile;
  }
};

// A row's softmax over some of the keys.
struct alignas(8) PartialSoftmax {
  float max;  // Or a score not far below it.
  float sum;  // Of exp(score - max).
};

// Where results go.
struct DecodeResults {
  StridedTensor output;
  float* lse;
  float* lse_residual;       // May be null.
  long long lse_strides[2];  // Like the output, it has a batch stride of zero for packed sequences.
  const Sequence* sequences;  // Null unless they are packed.
  int heads;
  int queries;  // Of each sequence. Packed sequences with more are left to the tiles.
  int value_dim;
  int splits;
  // With several splits, [batch, heads, queries, splits], and the sums with value_dim more.
  PartialSoftmax* softmaxes;
  float* sums;
};

struct DecodeArguments {
  StridedTensor query, key, value;
  // Unless the sequences are packed. Without data, each fills the cache and starts at query 0.
  IndexTensor lengths;
  int key_heads;
  int group;      // Heads for each key head.
  int row_tiles;  // For each key head.
  int head_dim;
  float scale;
  bool reads_query;  // Whether the program does.
  DecodeResults results;
  ProgramArguments program;  // Its queries are positions, and its keys the capacity.
};

struct LatentArguments {
  device::TensorMap key;
  int box_rows;  // What TMA takes from a page at a time: a power of two, or 0 if it cannot.
  DecodeArguments decode;
};

}  // namespace keel::attention::cuda
