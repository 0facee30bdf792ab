// For long sequences, a kernel lays coarser copies over the tables of bounds and over the block
// mask. Range analysis of a long run of tiles then reads only a few entries.
#pragma once

#include "attention/cuda/kernels/program.cuh"

namespace keel::attention::cuda {

// A lane joins one entry of the first copy, and its warp one of the second.
template <class Table>
KEEL_DEVICE void coarsen_bounds(const ProgramArguments& program) {
  static_assert(kCoarsening == kWarpSize);
  const i64 count = Table::all_granules(program);
  const i64 coarse_count = ceil_div(count, kCoarsening);
  auto* fine = Table::bounds(program, 0, 0);
  auto* coarse = fine + count;
  for_each_in_warps<kSupportThreads>(ceil_div(coarse_count, kCoarsening), [&](i64 coarsest) {
    const i64 own = min(coarsest * kCoarsening + lane_index(), coarse_count - 1);
    auto range = fine[own * kCoarsening];
#pragma unroll 8
    for (int i = 1; i < kCoarsening; ++i) {
      range = range.joined(fine[min(own * kCoarsening + i, count - 1)]);
    }
    coarse[own] = range;
    coarse[coarse_count + coarsest] = joined_across_lanes(range);
  });
}

// A warp takes a square of blocks, a column in each lane.
KEEL_DEVICE void coarsen_blocks(const ProgramArguments& program) {
  const BlockStates& fine = program.blocks;
  const int rows = ceil_div(program.queries, fine.query_block);
  const int columns = ceil_div(program.keys, fine.key_block);
  const int coarse_rows = ceil_div(rows, kCoarsening);
  const int coarse_columns = ceil_div(columns, kCoarsening);
  const int heads = fine.strides[1] == 0 ? 1 : program.heads;
  const i64 slices = (fine.strides[0] == 0 ? 1 : program.batch) * heads;
  for_each_in_warps<kSupportThreads>(slices * coarse_rows * coarse_columns, [&](i64 square) {
    const int column = min(int(square % coarse_columns) * kCoarsening + lane_index(), columns - 1);
    const int first_row = square / coarse_columns % coarse_rows * kCoarsening;
    const int slice = square / coarse_columns / coarse_rows;
    int state = kEmptyBlock;
#pragma unroll 8
    for (int i = 0; i < kCoarsening; ++i) {
      const int row = min(first_row + i, rows - 1);
      state = max(state, int{block_state(fine, slice / heads, slice % heads, row, column)});
    }
    program.coarse_blocks.data[square] = __reduce_max_sync(kAllLanes, state);
  });
}

template <class Program, class... Tables>
KEEL_DEVICE void coarsen(const ProgramArguments& program, TableList<Tables...>) {
  (coarsen_bounds<Tables>(program), ...);
  if constexpr (Program::kBlocks != Blocks::kNone) coarsen_blocks(program);
}

}  // namespace keel::attention::cuda
