// What the consumers learn about a tile besides its matrices: where it lies, and the windows of the
// tables of values that TMA brings with its keys.
#pragma once

#include "attention/cuda/kernels/search.cuh"
#include "attention/sm90/arguments.h"
#include "device/tma.cuh"

namespace keel::attention::sm90 {

// The part of a table of values that one tile reads, in shared memory.
template <class Table>
struct alignas(16) TableWindow {
  typename Table::Value entries[window_length(Table::kAxis)];

  // Where a pair lies, relative to the window of a tile that starts at query 0 and key 0.
  KEEL_DEVICE static int entry(int query, int key) {
    if (Table::kAxis == Axis::kDistance) return query - key + kWidestTile;
    return Table::kAxis == Axis::kQuery ? query : Table::kAxis == Axis::kKey ? key : 0;
  }

  template <int kTileQueries>
  static constexpr int kUsed =
      window_length(Table::kAxis) - (Table::kAxis == Axis::kQuery || Table::kAxis == Axis::kDistance
                                         ? kWidestTile - kTileQueries
                                         : 0);

  template <int kTileQueries>
  KEEL_DEVICE void load(const ProgramArguments& program, const Position& tile, Barrier& done) {
    const int first = Table::entry_of(program, tile) - entry(0, 0);
    load_bytes(reinterpret_cast<typename Table::Value(&)[kUsed<kTileQueries>]>(entries),
               Table::values(program, tile.batch, tile.head) + first, done);
  }
};

template <class List>
struct TableWindows;

template <class... Tables>
struct TableWindows<TableList<Tables...>> : TableWindow<Tables>... {
  template <int kTileQueries>
  static constexpr u32 kWindowsBytes =
      (0 + ... +
       (TableWindow<Tables>::template kUsed<kTileQueries> * sizeof(typename Tables::Value)));

  template <int kTileQueries>
  KEEL_DEVICE void load_windows(const ProgramArguments& program, const Position& tile,
                                Barrier& done) {
    (TableWindow<Tables>::template load<kTileQueries>(program, tile, done), ...);
  }

  // `query` and `key` count from the tile's corner.
  template <class Table>
  KEEL_DEVICE auto read(int query, int key) const {
    return TableWindow<Table>::entries[TableWindow<Table>::entry(query, key)];
  }
};

// One tile of work, as the scheduler describes it to the other warps. An item with nothing to visit
// has one that does not exist, and so does the end of the work.
template <bool kPacked>
struct alignas(16) WorkTile : Tile {
  static constexpr u32 kEndsItem = 2 * kInFullBlock;
  static constexpr u32 kEndsWork = 2 * kEndsItem;
  static constexpr u32 kHasHoles = 2 * kEndsWork;
  static constexpr u32 kSplitUnit = 1 << 16;  // An item's last tile has its split in these flags.

  u32 predecessor;  // For the order of a deterministic pass's sums. See turns.cuh.
  int packed[kPacked ? sizeof(Sequence) / sizeof(int) : 1];

  KEEL_DEVICE void set_sequence(const Sequence& sequence) {
    if constexpr (kPacked) reinterpret_cast<Sequence&>(packed) = sequence;
  }

  KEEL_DEVICE Sequence sequence(const ProgramArguments& program) const {
    if constexpr (kPacked) return reinterpret_cast<const Sequence&>(packed);
    return dense_sequence(program, corner.batch);
  }

  KEEL_DEVICE Rows queries(const CallArguments& call) const {
    return query_rows<kPacked>(sequence(call.program), corner.head, corner.query);
  }

  KEEL_DEVICE Rows keys(const CallArguments& call) const {
    return key_rows<kPacked>(sequence(call.program), key_head(call), corner.key);
  }

  KEEL_DEVICE int key_head(const CallArguments& call) const {
    return u32(corner.head) / call.group;
  }
};

// A tensor like bias[q, k] is too large for the caches, and the consumers read it pair by pair. So
// a producer warp asks for each tile's part of it in advance.
template <class Program, TileShape kShape>
KEEL_DEVICE void prefetch_rows(const ProgramArguments& program, const Tile& tile) {
  constexpr int kKeys = kShape.keys.rows;
  constexpr int kKeysInLine = 32;  // In float32.
  if (Program::kPeriod > 1 ||
      !(Program::kScoreReadsRows || (Program::kMaskReadsRows && tile.is(Tile::kMasked))))
    return;
  const auto [batch, head, query, key] = tile.corner;
#pragma unroll 1
  for (int row = lane_index(); row < kShape.queries.rows; row += kWarpSize) {
#pragma unroll
    for (int column = 0; column < kKeys + kKeysInLine; column += kKeysInLine) {
      Program::prefetch_rows({program, batch, head, query + row, key + min(column, kKeys - 1)});
    }
  }
}

// The windows are a base, which takes no room if there are none. NVRTC miscounts the size of a
// struct with [[no_unique_address]].
template <class Program>
struct TileNotes : TableWindows<typename Program::ValueTables> {
  WorkTile<Program::kPacked> tile;
};

// A pair of a tile, as a program sees it.
template <class Program>
struct Pair {
  static constexpr int kPeriod = Program::kPeriod;

  const ProgramArguments& program;
  const TileNotes<Program>& notes;
  int batch;
  int head;
  int query;
  int key;
  int distance;
  int query_in_tile;
  int key_in_tile;

  KEEL_DEVICE static Pair at(const ProgramArguments& program, const TileNotes<Program>& notes,
                             int query_in_tile, int key_in_tile, int head_in_tile = 0) {
    const Position& tile = notes.tile.corner;
    __builtin_assume(tile.query >= 0 && tile.key >= 0);
    const int query = tile.query + query_in_tile * kPeriod;
    const int key = tile.key + key_in_tile * kPeriod;
    return {program,     notes,         tile.batch, tile.head + head_in_tile, query, key,
            query - key, query_in_tile, key_in_tile};
  }

  // Constant steps from one pair show the compiler which pairs lie on the same diagonal.
  KEEL_DEVICE Pair moved(int queries, int keys) const {
    return {program,
            notes,
            batch,
            head,
            query + queries * kPeriod,
            key + keys * kPeriod,
            distance + (queries - keys) * kPeriod,
            query_in_tile + queries,
            key_in_tile + keys};
  }

  // For the Accumulator that starts with this pair.
  template <bool kTransposed>
  KEEL_DEVICE ValidPairs<Program, kTransposed> validity() const {
    return {program, notes.tile.sequence(program), query, key};
  }

  template <class Table>
  KEEL_DEVICE auto read() const {
    return notes.template read<Table>(query_in_tile, key_in_tile);
  }

  KEEL_DEVICE int block_state() const {
    if constexpr (Program::kBlocks == Blocks::kWholeTiles) {
      return notes.tile.is(Tile::kInFullBlock) ? kFullBlock : kPartialBlock;
    }
    return nearest_block_state(program, {batch, head, query, key});
  }
};

// A pair for which Program::has_plain_rows holds.
template <class Program>
struct PairInPlainRows : Pair<Program> {
  int first_key;  // Of the thread's elements. It is even.
  int column;     // From there to this pair, which is a constant.
};

}  // namespace keel::attention::sm90
