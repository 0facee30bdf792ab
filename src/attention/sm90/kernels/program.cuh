// The contract between a rendered program and the kernels. A program is a struct with:
//
//   kKeepsScore          the score is not modified, and the scale is positive
//   kConstantSlope       the host has folded the slope into the gradient's scale
//   kBlocks              how the block mask lines up with the tiles
//   kTrainsOnScores      the gradients of captures need more than those of the unmodified scores
//   ValueTables, BoundTables, TrainedLoads
//   float score(pair, float score), float slope(pair, float score), bool keep(pair)
//   Coverage cover(Region)
//
// Kernels call these for one pair at a time in unrolled loops. The compiler then shares whatever
// depends only on a row, a column or a diagonal of the thread's elements.
#pragma once

#include "attention/sm90/kernels/tables.cuh"

namespace keel::attention::sm90 {

struct Coverage {
  bool any_kept;
  bool all_kept;
};

// What each of TrainedLoads derives from. capture_gradients.cuh says what else they have.
template <Axis kAxis, int kWord>
struct SummedLoad : Table<float, kAxis, true, true, kWord> {};

struct DirectLoad {
  static constexpr Axis kAxis = Axis::kMany;
};

// The values of keel::attention::BlockState.
inline constexpr int kEmptyBlock = 0;
inline constexpr int kPartialBlock = 1;
inline constexpr int kFullBlock = 2;

KEEL_DEVICE u8& block_state(const BlockStates& blocks, int batch, int head, u32 row, u32 column) {
  return blocks.data[batch * blocks.strides[0] + head * blocks.strides[1] +
                     row * blocks.strides[2] + column * blocks.strides[3]];
}

// The pairs of a tile that exist, with the states of the blocks that they touch.
template <class Program>
KEEL_DEVICE Region region_of(const ProgramArguments& program, const Position& tile, int queries,
                             int keys) {
  Region region{program,
                tile.batch,
                tile.head,
                {tile.query, tile.query + op::min(queries, program.queries - tile.query) - 1},
                {tile.key, tile.key + op::min(keys, program.keys - tile.key) - 1},
                {kPartialBlock, kPartialBlock}};
  if constexpr (Program::kBlocks != Blocks::kNone) {
    const BlockStates& blocks = program.blocks;
    const u32 first_row = u32(region.query.lower) / blocks.query_block;
    const u32 first_column = u32(region.key.lower) / blocks.key_block;
    const int first = block_state(blocks, tile.batch, tile.head, first_row, first_column);
    region.block_state = {first, first};
    if constexpr (Program::kBlocks == Blocks::kAnySize) {
#pragma unroll 1
      for (u32 row = first_row; row * blocks.query_block <= region.query.upper; ++row) {
#pragma unroll 1
        for (u32 column = first_column; column * blocks.key_block <= region.key.upper; ++column) {
          const int state = block_state(blocks, tile.batch, tile.head, row, column);
          region.block_state = region.block_state.joined({state, state});
        }
      }
    }
  }
  return region;
}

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
    const int query = tile.query + query_in_tile;
    const int key = tile.key + key_in_tile;
    return {program, notes,       tile.batch,    tile.head,  query,
            key,     query - key, query_in_tile, key_in_tile};
  }

  // Constant steps from one pair show the compiler which pairs lie on the same diagonal.
  KEEL_DEVICE Pair moved(int queries, int keys) const {
    return {program,
            notes,
            batch,
            head,
            query + queries,
            key + keys,
            distance + (queries - keys),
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
    return sm90::block_state(program.blocks, batch, head,
                             u32(op::min(query, program.queries - 1)) / program.blocks.query_block,
                             u32(op::min(key, program.keys - 1)) / program.blocks.key_block);
  }
};

}  // namespace keel::attention::sm90
