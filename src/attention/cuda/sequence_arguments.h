// Where each sequence's queries and keys lie, and the order in which a grid takes their tiles. The
// host and the kernels share this, so it uses no standard header.
#pragma once

#include "device/fault.h"

namespace keel::attention::cuda {

// Of int32 or int64, in one or two dimensions.
struct IndexTensor {
  const void* data;
  long long strides[2];
  bool is_wide;
};

inline constexpr int kFaulty = -1;

struct alignas(8) Sequence {
  int number;  // What a program sees as the batch.
  int first_query;
  int queries;
  int first_key;
  int keys;       // kFaulty if its boundaries or its length are wrong. Its results are then NaN.
  int key_slots;  // The rows from `first_key` on that are its own. Those past `keys` are unused.
};

// A side of a Band that hides no key. Adding a position to it cannot overflow.
inline constexpr int kUnbounded = 1 << 30;

// A keel::attention::Window.
struct Band {
  int left;
  int right;
};

struct PageTable {
  IndexTensor numbers;
  int pages;  // In the pool.
  int page_size;
};

// Of float8 keys or values, by sequence and key head. Without data each is 1.
struct Scales {
  const float* data;
  long long strides[2];
};

struct SequenceArguments {
  // Null unless the sequences are packed. After them comes one with no keys, which owns the rows
  // past the last boundaries.
  const Sequence* packed;
  int key_slots;  // Of all the sequences together.
  Band band;
  PageTable page_table;
  Scales key_scales, value_scales;
  device::FaultLog faults;
};

// One tile of a packed sequence. The tiles of a sequence are neighbours in a list.
struct alignas(16) WorkEntry {
  Sequence sequence;
  int first_entry;
  int slices_per_round;  // Zero after the last tile.
};

// Hands work items to a grid. An item is one tile of queries (forward) or of keys (backward) in
// one slice, which is a sequence and a head, or the heads that share a tile.
struct Schedule {
  unsigned* claimed;     // Starts at zero. If it is null, the blocks take the items in turn.
  WorkEntry* entries;    // Null unless the sequences are packed.
  int slices;            // Of the whole batch, or of one packed sequence.
  int tiles;             // In a slice, or the most that all packed sequences can have together.
  int slices_per_round;  // So many run side by side, with the operands that they share in L2.
  int last_round_items;  // At least. The longest items must not start late, or the grid ends
                         // ragged.
  int splits;            // Of a tile of keys. Each is a slice, and takes every so many query tiles.
};

// A Schedule, and what it takes to list the tiles of packed sequences for it.
struct WorkList {
  Schedule schedule;
  bool holds_keys;  // Whether an item is a tile of keys, which streams the queries past it.
  int tile_rows;
  int rows_in_l2;  // Of the streamed side, for one key head.
  int slices_per_key_head;
  int grid_tiles;    // Of `schedule.tiles`, those that get blocks of their own.
  int most_decoded;  // Sequences of up to so many queries are left to the decoding kernel.

  constexpr int slices_per_round(int streamed_rows) const {
    const long long key_heads = rows_in_l2 / (streamed_rows > 1 ? streamed_rows : 1);
    const long long slices = (key_heads > 1 ? key_heads : 1) * slices_per_key_head;
    return slices < schedule.slices ? static_cast<int>(slices) : schedule.slices;
  }
};

inline constexpr int kListingThreads = 1024;
inline constexpr int kMostWorkLists = 3;

struct ListingArguments {
  IndexTensor query_starts, key_starts, key_lengths;  // The last two may have no data.
  int sequences;
  int queries;
  int keys;  // With pages, the capacity of each sequence.
  bool is_paged;
  Band band;
  device::FaultLog faults;
  Sequence* records;
  WorkList lists[kMostWorkLists];  // One for each block.
};

}  // namespace keel::attention::cuda
