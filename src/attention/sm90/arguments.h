// What the host and the kernels agree on: tilings and kernel arguments. NVRTC compiles this too, so
// it uses no standard header.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/tensor_map.h"

namespace keel::attention::sm90 {

using namespace cuda;

// Two warpgroups share a tile of scores, 64 rows each. The backward pass holds the tile transposed,
// next to the sums for dK and dV, which leaves registers for only half as many queries.
inline constexpr int kForwardTileRows = 128;
inline constexpr int kBackwardTileQueries = kSupportQueries;
inline constexpr unsigned kFewestBackwardKeys = 64;

inline constexpr int kSharedBytes = 227 * 1024;  // A block has its multiprocessor to itself.

struct ForwardTiling {
  int keys;
  int stages;                  // Of keys, and of values.
  int store_columns;           // Of a warp's StoreBuffer. With none, it stores from its registers.
  bool holds_queries = false;  // In registers, which spares shared memory and frees Q's buffer.
  bool ping_pong = true;       // Whether the two warpgroups alternate on the tensor cores.
  int heads = 1;               // As in TileShape.
  // What TMA takes from a page at a time. With none, threads copy the pages with cp.async.
  int page_box_rows = 0;

  constexpr TileShape shape(unsigned period) const {
    return {{static_cast<unsigned>(kForwardTileRows / heads), period},
            {static_cast<unsigned>(keys), period},
            heads};
  }
};

// They differ in which warpgroups compute what. Each has a file of that name.
enum class BackwardKernel { kAssisted, kSplit, kLean, kWide };

struct BackwardTiling {
  BackwardKernel kernel;
  int stages;         // Of queries and their dO.
  int store_columns;  // Of a consumer warp's StoreBuffer.
  // Whether there are registers to read a tile's Statistics into ahead of their products.
  bool reads_early = false;
  int parts = 1;  // A launch computes only one of so many parts of each gradient's columns.

  constexpr TileShape shape(unsigned period) const {
    return {{kBackwardTileQueries, period},
            {kernel == BackwardKernel::kWide ? kFewestBackwardKeys : 128U, period}};
  }
  // The warpgroups are two consumers, the producers, and maybe the assistant.
  constexpr int threads() const { return 128 * (kernel == BackwardKernel::kAssisted ? 4 : 3); }
};

inline constexpr int kForwardThreads = 3 * 128;

// A tensor as TMA sees it, and as threads do.
struct MappedTensor {
  device::TensorMap map;
  Matrices matrices;
};

// A pool of pages has one ragged map, whose offsets count a unit that divides both of these.
struct MappedPool : MappedTensor {
  int page_step;
  int slot_step;
};

struct ForwardArguments {
  device::TensorMap query;
  MappedPool key, value;  // The steps count only if they are paged.
  MappedTensor output;
  Totals totals;
  CallArguments call;
};

// How many tiles of keys add to the dQ of a tile of queries. Only several need float32 sums.
enum class Visitors { kNone, kOne, kSeveral };

// The Statistics of a tile of queries, field by field.
struct alignas(16) TileStatistics {
  // For an unmodified program, the four queries that a thread has among every 16 are neighbours, so
  // that one load reads them. Other programs lack the registers for so many at once.
  static constexpr int place_of(int query, bool is_unmodified) {
    if (!is_unmodified) return query;
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
  }

  float pivot[kBackwardTileQueries];
  float correction[kBackwardTileQueries];
  float delta[kBackwardTileQueries];
  Visitors visitors;
  unsigned has_pivots;  // A byte for each strip.
};

// A packed sequence starts a new strip of sums, but only if it has several tiles of keys. Both its
// number and its first key bound how many such sequences lie before it.
constexpr unsigned first_packed_strip(unsigned sequence, unsigned first_query, unsigned first_key) {
  const unsigned key_tiles = first_key / kFewestBackwardKeys;
  return first_query / kStripRows + (sequence < key_tiles ? sequence : key_tiles);
}

// Scratch memory that the kernels of the backward pass hand to each other.
struct QueryScratch {
  TileStatistics* statistics;  // [slices, tiles]
  float* sums;                 // [slices, strips, 16 x width]: dQ while it is being summed.
  unsigned* counters;          // [slices, strips, 2]. Only in a deterministic pass.
  unsigned* claimed;           // That of the Schedule.
  int tiles;
  int strips;
};

// Of the kernels before and after the backward one, which have a block for each tile of queries.
struct SupportArguments {
  Saved saved;
  Matrices d_query;
  QueryScratch scratch;
  float gradient_scale;
  CallArguments call;
};

struct BackwardArguments {
  device::TensorMap query, key, value, d_output;
  MappedTensor d_key, d_value;  // The columns of this part, like `d_query`.
  Matrices d_query;
  QueryScratch scratch;
  float gradient_scale;  // The scale, times the modification's slope if that is a constant.
  int part;
  CallArguments call;
};

}  // namespace keel::attention::sm90
