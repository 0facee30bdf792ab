// What the host and the kernels agree on: tile sizes and kernel arguments. NVRTC compiles this too,
// so it uses no standard header.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/tensor_map.h"

namespace keel::attention::sm90 {

using namespace cuda;

// Two warpgroups share a tile of scores, 64 rows each. The backward pass holds the tile transposed,
// next to the sums for dK and dV, which leaves registers for only half as many queries.
inline constexpr int kTileKeys = kWidestTile;
inline constexpr int kForwardTileQueries = 128;
inline constexpr int kBackwardTileQueries = 64;
inline constexpr int kStoreRows = 16;  // Each warp stores its own rows.

inline constexpr int kNarrowHeadDim = 64;

// The widest heads leave registers and shared memory for only half as many keys.
constexpr int tile_keys(int head_dim) {
  return head_dim == kWideHeadDim ? kTileKeys / 2 : kTileKeys;
}

// How tiles cover the queries or the keys. A tile takes every `period`-th index, so that many
// interleave. Some of the last may start past the end.
struct Tiles {
  unsigned rows;
  unsigned period;

  constexpr unsigned span() const { return rows * period; }
  constexpr int count(unsigned length) const { return (length + span() - 1) / span() * period; }
  constexpr int first_of(unsigned tile) const { return tile / period * span() + tile % period; }
  constexpr unsigned number_of(unsigned first) const {
    return first / span() * period + first % period;
  }
  // From a tile's first index to just past its last.
  constexpr int reach() const { return span() - period + 1; }
};

// The warpgroups are the producers, two consumers, and for narrow heads one that computes dQ.
constexpr int block_threads(bool backward, int head_dim) {
  return 128 * (backward && head_dim == kNarrowHeadDim ? 4 : 3);
}

inline constexpr int kSharedBytes = 227 * 1024;  // A block has its multiprocessor to itself.

struct ForwardArguments {
  device::TensorMap query, key, value, output;
  float* lse;
  float* lse_residual;
  float* max_scores;
  DropoutArguments dropout;
  float scale;
  int heads_per_key_head;
  Schedule schedule;
  ProgramArguments program;
};

// How many tiles of keys add to the dQ of a tile of queries. Only several need float32 sums.
enum class Visitors { kNone, kOne, kSeveral };

// What the backward pass needs to know about a tile of queries. An LSE is +inf for a query that has
// no keys or does not exist, which makes its probabilities zero.
struct alignas(16) QueryStatistics {
  float lse[kBackwardTileQueries];
  float lse_base2[kBackwardTileQueries];
  float residual_base2[kBackwardTileQueries];
  float delta[kBackwardTileQueries];  // output . d_output - d_lse
  Visitors visitors;
};

inline constexpr int kTurnCounters = 8;  // One for each consumer warp.

// Scratch memory of the backward pass. Each is [batch, heads, query tiles].
struct QueryTiles {
  QueryStatistics* statistics;
  void* sums;  // QuerySums
  // Only where tiles of keys take turns.
  unsigned* visits;  // A bit for each of them.
  unsigned* turns;
  int visit_words;
};

struct PrepareArguments {
  StridedTensor output, d_output, d_lse;  // The last may be null.
  const float* lse;
  const float* lse_residual;
  int value_dim;
  QueryTiles query_tiles;
  ProgramArguments program;
};

struct BackwardArguments {
  device::TensorMap query, key, value, d_output, d_key, d_value;
  StridedTensor d_query;
  DropoutArguments dropout;
  int head_dim;
  QueryTiles query_tiles;
  float scale;
  float gradient_scale;  // The scale, times the modification's slope if that is a constant.
  int heads_per_key_head;
  Schedule schedule;
  ProgramArguments program;
};

struct FinishArguments {
  device::TensorMap d_query;
  QueryTiles query_tiles;
  float gradient_scale;
  int heads;
  int queries;
  unsigned period;
};

}  // namespace keel::attention::sm90
