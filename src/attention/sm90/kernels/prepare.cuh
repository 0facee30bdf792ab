// The kernel that runs before the backward one, with a block for each tile of queries.
#pragma once

#include "attention/sm90/kernels/query_tiles.cuh"
#include "attention/sm90/kernels/roles.cuh"

namespace keel::attention::sm90 {

template <class Element, int kHeadDim, int kPeriod>
KEEL_DEVICE void write_statistics(const PrepareArguments& arguments, RowIndex tile,
                                  QueryStatistics& statistics) {
  constexpr int kLanesPerRow = kHeadDim / kChunkColumns;
  constexpr int kRowsPerPass = kSupportThreads / kLanesPerRow;
  constexpr int kPasses = kBackwardTileQueries / kRowsPerPass;
  static_assert(kPasses <= kLanesPerRow, "each lane writes the statistics of at most one row");

  const auto [batch, head, first_query] = tile;
  const int chunk = threadIdx.x % kLanesPerRow;
  const int first_row = threadIdx.x / kLanesPerRow;

  float delta = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int query = first_query + (pass * kRowsPerPass + first_row) * kPeriod;
    uint4 bits[2] = {};
    if (query < arguments.program.queries && chunk * kChunkColumns < arguments.value_dim) {
      bits[0] =
          reinterpret_cast<uint4*>(row_of<Element>(arguments.output, batch, head, query))[chunk];
      bits[1] =
          reinterpret_cast<uint4*>(row_of<Element>(arguments.d_output, batch, head, query))[chunk];
    }
    const float dot = sum_lanes<kLanesPerRow>(add_products<Element>(0, bits[0], bits[1]));
    if (chunk == pass) delta = dot;
  }

  if (chunk < kPasses) {
    const int row = chunk * kRowsPerPass + first_row;
    const int query = first_query + row * kPeriod;
    const i64 index =
        i64{batch * arguments.program.heads + head} * arguments.program.queries + query;
    const bool has_keys = query < arguments.program.queries && arguments.lse[index] != -kInfinity;
    const float lse = has_keys ? arguments.lse[index] : kInfinity;
    const float residual = has_keys ? arguments.lse_residual[index] * kLog2E : 0;
    if (has_keys && arguments.d_lse.data != nullptr) {
      delta -= *row_of<float>(arguments.d_lse, batch, head, query);
    }
    statistics.lse[row] = lse;
    statistics.lse_base2[row] = fmaf(lse, kLog2E, residual);
    statistics.residual_base2[row] = residual;
    statistics.delta[row] = has_keys ? delta : 0;
  }
}

// Asks what the backward kernel's scouts will ask, and so gets the same answers. Where they take
// turns, it notes every answer.
template <class Program, Tiles kKeys>
KEEL_DEVICE int count_visitors(const PrepareArguments& arguments, RowIndex tile) {
  const ProgramArguments& program = arguments.program;
  const QueryTiles& tiles = arguments.query_tiles;
  const bool takes_turns = tiles.turns != nullptr;
  if (takes_turns && threadIdx.x < kTurnCounters) {
    tiles.turns[i64{blockIdx.x} * kTurnCounters + threadIdx.x] = 0;
  }
  int count = 0;
  for (int first = 0; first < kKeys.count(program.keys) && (count < 2 || takes_turns);
       first += kSupportThreads) {
    const int key_tile = first + threadIdx.x;
    const Position corner{tile.outer, tile.inner, tile.row, kKeys.first_of(key_tile)};
    const bool exists = corner.key < program.keys;
    const bool visits = exists && classify<Program, backward_query_tiles(kKeys.period), kKeys>(
                                      program, corner) != 0;
    const u32 word = __ballot_sync(kAllLanes, visits);
    if (takes_turns && exists && lane_index() == 0) {
      tiles.visits[i64{blockIdx.x} * tiles.visit_words + key_tile / kWarpSize] = word;
    }
    count += __syncthreads_count(visits);
  }
  return count;
}

template <class Element, int kHeadDim, class Program>
KEEL_DEVICE void prepare_backward(const PrepareArguments& arguments) {
  constexpr int kPeriod = Program::kPeriod;
  const RowIndex tile =
      query_tile_of_block(arguments.program.heads, arguments.program.queries, kPeriod);
  QueryStatistics& statistics = arguments.query_tiles.statistics[blockIdx.x];
  write_statistics<Element, kHeadDim, kPeriod>(arguments, tile, statistics);

  const int count = count_visitors<Program, Tiles{tile_keys(kHeadDim), kPeriod}>(arguments, tile);
  const bool writes_at_once = count == 1 && kHeadDim != kWideHeadDim;
  const Visitors visitors = count == 0       ? Visitors::kNone
                            : writes_at_once ? Visitors::kOne
                                             : Visitors::kSeveral;
  if (threadIdx.x == 0) statistics.visitors = visitors;
  if (visitors != Visitors::kSeveral) return;
  auto* sums = reinterpret_cast<float4*>(&sums_of<kHeadDim>(arguments.query_tiles, blockIdx.x));
#pragma unroll
  for (int i = 0; i < sizeof(QuerySums<kHeadDim>) / sizeof(float4); i += kSupportThreads) {
    sums[i + threadIdx.x] = {};
  }
}

}  // namespace keel::attention::sm90
