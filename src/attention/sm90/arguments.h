// What the host and the kernels agree on: tilings and kernel arguments. NVRTC compiles this too, so
// it uses no standard header.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/tensor_map.h"

namespace keel::attention::sm90 {

using namespace cuda;

// Each consumer warpgroup has so many rows of a tile of scores. The backward pass holds the tile
// transposed, next to the sums for dK and dV, which leaves registers for only 64 queries.
inline constexpr int kRowsOfGroup = 64;
inline constexpr int kBackwardTileQueries = kSupportQueries;
inline constexpr unsigned kFewestBackwardKeys = 64;
inline constexpr int kBackwardWarps = 8;  // Of consumers.

// For each of the blocks that share a multiprocessor. The driver takes 1 KiB of each.
constexpr int shared_bytes(int resident_blocks) { return (228 / resident_blocks - 1) * 1024; }
inline constexpr int kSharedBytes = shared_bytes(1);

struct ForwardTiling {
  int keys;
  int stages;                  // Of keys, and of values.
  int store_columns;           // Of a warp's StoreBuffer. With none, it stores from its registers.
  bool holds_queries = false;  // In registers, which spares shared memory and frees Q's buffer.
  bool ping_pong = true;       // Whether the warpgroups take turns on the tensor cores.
  int groups = 2;              // Of consumers. A third spreads each key's load over more queries.
  int resident_blocks = 1;     // On a multiprocessor.
  int heads = 1;               // As in TileShape.
  // What TMA takes from a page at a time. With none, threads copy the pages with cp.async.
  int page_box_rows = 0;

  constexpr int rows() const { return groups * kRowsOfGroup; }
  constexpr int threads() const { return 128 * (groups + 1); }
  constexpr TileShape shape(unsigned period) const {
    return {{static_cast<unsigned>(rows() / heads), period},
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
  int parts = 1;       // A launch computes only one of so many parts of each gradient's columns.
  int key_stages = 1;  // With two, an item's keys and values load under the item before.

  constexpr TileShape shape(unsigned period) const {
    return {{kBackwardTileQueries, period},
            {kernel == BackwardKernel::kWide ? kFewestBackwardKeys : 128U, period}};
  }
  // The warpgroups are two consumers, the producers, and maybe the assistant.
  constexpr int threads() const { return 128 * (kernel == BackwardKernel::kAssisted ? 4 : 3); }
};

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
  unsigned turn;        // The counter of a deterministic pass.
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

// The shares are [batch, key heads, keys, splits], each a row of float32 columns.
struct SharesArguments {
  StridedTensor key_shares, value_shares;
  Matrices d_key, d_value;
  unsigned batch, heads, keys;
  int splits;
};

struct BackwardArguments {
  device::TensorMap query, key, value, d_output;
  MappedTensor d_key, d_value;             // The columns of this part, like `d_query`.
  StridedTensor key_shares, value_shares;  // In their place, if the schedule has splits.
  Matrices d_query;
  QueryScratch scratch;
  float gradient_scale;  // The scale, times the modification's slope if that is a constant.
  int part;
  CallArguments call;
};

}  // namespace keel::attention::sm90
