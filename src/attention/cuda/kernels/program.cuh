// The contract between a rendered program and the kernels. A program is a struct with:
//
//   kUnmodified          the score is not modified, and the scale is positive
//   kConstantSlope       the host has folded the slope into the gradient's scale
//   kBlocks              how the block mask lines up with the tiles
//   kPacked, kPaged      the sequences lie end to end; their keys lie in pages
//   kMasksByHead         the mask, apart from the block mask, reads the head
//   kScoreReadsRows, kMaskReadsRows   it reads a tensor like bias[q, k]
//   kPeriod              `cover` is for tiles that take every so many queries and keys
//   kTrainsOnScores      the gradients of captures need more than those of the unmodified scores
//   ValueTables, BoundTables, TrainedLoads
//   float score(pair, float score), float slope(pair, float score), bool keep(pair)
//   prefetch_rows(pair) and bool has_plain_rows(pair, end of the keys), for those tensors
//   Coverage cover(Region), and bool may_keep(Region) for tiles of any period
//   Culprit culprit(pair), only in an audit
//
// Kernels call these for one pair at a time in unrolled loops. The compiler then shares whatever
// depends only on a row, a column or a diagonal of the thread's elements.
#pragma once

#include "attention/cuda/kernels/tables.cuh"
#include "device/memory.cuh"

namespace keel::attention::cuda {

struct Coverage {
  bool any_kept;
  bool all_kept;
};

struct Culprit {
  i64 index;
  i64 size;
};

// What each of TrainedLoads derives from. capture_gradients.cuh says what else they have.
template <class Sum, Axis kAxis, bool kPacked, int kWord>
struct SummedLoad : Table<Sum, kAxis, true, true, kPacked, kWord> {};

struct DirectLoad {
  static constexpr Axis kAxis = Axis::kMany;
};

// A load inside a sum over a row. Pairs that agree along `kAxisOfRow` read the same row.
template <Axis kAxisOfRow, int kLength>
struct RowLoad : DirectLoad {
  static constexpr Axis kRowAxis = kAxisOfRow;
  static constexpr int kElements = kLength;
};

// The values of keel::attention::BlockState.
inline constexpr int kEmptyBlock = 0;
inline constexpr int kPartialBlock = 1;
inline constexpr int kFullBlock = 2;

KEEL_DEVICE u8& block_state(const BlockStates& blocks, int batch, int head, u32 row, u32 column) {
  return blocks.data[batch * blocks.strides[0] + head * blocks.strides[1] +
                     row * blocks.strides[2] + column * blocks.strides[3]];
}

// The state of a pair's block.
KEEL_DEVICE int block_state_at(const ProgramArguments& program, const Position& pair) {
  return block_state(program.blocks, pair.batch, pair.head,
                     u32(pair.query) / program.blocks.query_block,
                     u32(pair.key) / program.blocks.key_block);
}

// For a pair of a tile, which may overhang the lengths.
KEEL_DEVICE int nearest_block_state(const ProgramArguments& program, const Position& pair) {
  return block_state_at(program, {pair.batch, pair.head, op::min(pair.query, program.queries - 1),
                                  op::min(pair.key, program.keys - 1)});
}

// A pair outside any tile. Programs for it have no tables of values.
struct LonePair {
  const ProgramArguments& program;
  int batch;
  int head;
  int query;
  int key;
  int distance = query - key;

  KEEL_DEVICE int block_state() const { return block_state_at(program, {batch, head, query, key}); }
};

// The indices from `first` on, up to `count` of them, that are below `length`.
KEEL_DEVICE Range<int> indices_from(int first, int count, int length) {
  return {first, first + op::min(count, length - first) - 1};
}

// The least and greatest state of the blocks that a region touches.
template <bool kIsOneBlock>
KEEL_DEVICE Range<int> states_over(const BlockStates& blocks, const Region& region) {
  const u32 first_row = u32(region.query.lower) / blocks.query_block;
  const u32 first_column = u32(region.key.lower) / blocks.key_block;
  const int first = block_state(blocks, region.batch, region.head, first_row, first_column);
  Range<int> states{first, first};
  if constexpr (!kIsOneBlock) {
#pragma unroll 1
    for (u32 row = first_row; row * blocks.query_block <= region.query.upper; ++row) {
#pragma unroll 1
      for (u32 column = first_column; column * blocks.key_block <= region.key.upper; ++column) {
        const int state = block_state(blocks, region.batch, region.head, row, column);
        states = states.joined({state, state});
      }
    }
  }
  return states;
}

// For pairs that exist, and lie in one tile.
template <class Program>
KEEL_DEVICE Region region_of(const ProgramArguments& program, int batch, int head,
                             Range<int> queries, Range<int> keys) {
  Region region{program, batch, head, queries, keys, {kPartialBlock, kPartialBlock}};
  if constexpr (Program::kBlocks != Blocks::kNone) {
    region.block_state =
        states_over<Program::kBlocks == Blocks::kWholeTiles>(program.blocks, region);
  }
  return region;
}

// For any pairs that exist, if the program has coarse bounds.
template <class Program>
KEEL_DEVICE Region coarse_region_of(const ProgramArguments& program, int batch, int head,
                                    Range<int> queries, Range<int> keys) {
  Region region{program, batch, head, queries, keys, {kPartialBlock, kPartialBlock}, true};
  if constexpr (Program::kBlocks != Blocks::kNone) {
    region.block_state = {kEmptyBlock, states_over<false>(program.coarse_blocks, region).upper};
  }
  return region;
}

}  // namespace keel::attention::cuda
