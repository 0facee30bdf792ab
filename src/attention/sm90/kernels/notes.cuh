// What the consumers learn about a tile: its ticket, and the windows of the tables of values that
// TMA brings with its keys.
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "attention/sm90/arguments.h"
#include "device/tma.cuh"

namespace keel::attention::sm90 {

// The part of a table of values that one tile reads, in shared memory.
template <class Table>
struct alignas(16) TableWindow {
  typename Table::Value entries[window_length(Table::kAxis)];

  // Where a pair lies, relative to the window of a tile that starts at query 0 and key 0.
  KEEL_DEVICE static int entry(int query, int key) {
    if (Table::kAxis == Axis::kDistance) return query - key + kTileKeys;
    return Table::kAxis == Axis::kQuery ? query : Table::kAxis == Axis::kKey ? key : 0;
  }

  template <int kTileQueries>
  static constexpr int kUsed =
      window_length(Table::kAxis) - (Table::kAxis == Axis::kQuery || Table::kAxis == Axis::kDistance
                                         ? kTileKeys - kTileQueries
                                         : 0);

  template <int kTileQueries>
  KEEL_DEVICE void load(const ProgramArguments& program, const Position& tile, Barrier& done) {
    const int first = Table::entry_of(program, tile.query, tile.key) - entry(0, 0);
    load_bytes(reinterpret_cast<typename Table::Value(&)[kUsed<kTileQueries>]>(entries),
               Table::values(program, tile.batch, tile.head) + first, done);
  }
};

template <class List>
struct Windows;

template <class... Tables>
struct Windows<TableList<Tables...>> : TableWindow<Tables>... {
  template <int kTileQueries>
  static constexpr u32 kBytes =
      (0 + ... +
       (TableWindow<Tables>::template kUsed<kTileQueries> * sizeof(typename Tables::Value)));

  template <int kTileQueries>
  KEEL_DEVICE void load(const ProgramArguments& program, const Position& tile, Barrier& done) {
    (TableWindow<Tables>::template load<kTileQueries>(program, tile, done), ...);
  }

  // `query` and `key` count from the tile's corner.
  template <class Table>
  KEEL_DEVICE auto read(int query, int key) const {
    return TableWindow<Table>::entries[TableWindow<Table>::entry(query, key)];
  }
};

// One tile of work, as the scout describes it to the other warps.
struct alignas(16) Ticket {
  enum Flag : u32 {
    kHasTile = 1,  // Unset for an item with nothing to visit, and after the last item.
    kEndsItem = 2,
    kEndsWork = 4,
    kMasked = 8,   // The program may drop some pairs.
    kRagged = 16,  // The tile overhangs a length.
    kInFullBlock = 32,
  };

  Position tile;
  u32 flags;
  u32 turn;  // Among the tiles of keys that add to these queries' gradient.
};

// All that the consumers know about a tile besides its matrices.
template <class Program>
struct TileNotes {
  Ticket ticket;
  Windows<typename Program::ValueTables> windows;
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
                             int query_in_tile, int key_in_tile) {
    const Position& tile = notes.ticket.tile;
    __builtin_assume(tile.query >= 0 && tile.key >= 0);
    const int query = tile.query + query_in_tile * kPeriod;
    const int key = tile.key + key_in_tile * kPeriod;
    return {program, notes,       tile.batch,    tile.head,  query,
            key,     query - key, query_in_tile, key_in_tile};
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

  KEEL_DEVICE bool exists() const { return (query < program.queries) & (key < program.keys); }

  template <class Table>
  KEEL_DEVICE auto read() const {
    return notes.windows.template read<Table>(query_in_tile, key_in_tile);
  }

  KEEL_DEVICE int block_state() const {
    if constexpr (Program::kBlocks == Blocks::kWholeTiles) {
      return notes.ticket.flags & Ticket::kInFullBlock ? kFullBlock : kPartialBlock;
    }
    return nearest_block_state(program, {batch, head, query, key});
  }
};

}  // namespace keel::attention::sm90
