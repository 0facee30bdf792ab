// The exact state of each block of a mask. Each lane runs range analysis on a block, which settles
// most. The warp then takes the others in turn, and looks at a block's pairs until it has seen one
// kept and one dropped.
#pragma once

#include "attention/cuda/kernels/program.cuh"

namespace keel::attention::cuda {

template <class Program>
KEEL_DEVICE Coverage inspect_as_warp(const Region& region) {
  Coverage seen{false, true};
  for (int query = region.query.lower; query <= region.query.upper; ++query) {
    for (int first = region.key.lower; first <= region.key.upper; first += kWarpSize) {
      const int key = op::min(first + lane_index(), region.key.upper);
      const bool kept =
          Program::keep(LonePair{region.program, region.batch, region.head, query, key});
      const u32 lanes = __ballot_sync(kAllLanes, kept);
      seen = {seen.any_kept || lanes != 0, seen.all_kept && lanes == kAllLanes};
    }
    if (seen.any_kept && !seen.all_kept) break;
  }
  return seen;
}

template <class Program>
KEEL_DEVICE void classify_blocks(const ProgramArguments& program) {
  constexpr int kWarps = kSupportThreads / kWarpSize;
  const int query_block = program.blocks.query_block;
  const int key_block = program.blocks.key_block;
  const int rows = (program.queries - 1) / query_block + 1;
  const int columns = (program.keys - 1) / key_block + 1;
  const i64 count = i64{program.batch} * program.heads * rows * columns;
  const auto region_at = [&](i64 i) {
    const int column = i % columns;
    const int row = i / columns % rows;
    const int slice = i / columns / rows;
    return region_of<Program>(program, slice / program.heads, slice % program.heads,
                              indices_from(row * query_block, query_block, program.queries),
                              indices_from(column * key_block, key_block, program.keys));
  };

  // A warp's blocks lie a grid apart, so that undecided neighbours go to different warps.
  const i64 warps = i64{gridDim.x} * kWarps;
  for (i64 first = blockIdx.x * kWarps + warp_index(); first < count; first += warps * kWarpSize) {
    const i64 own = first + lane_index() * warps;
    const bool exists = own < count;
    const Region region = region_at(exists ? own : first);
    Coverage coverage = Program::cover(region);
    u32 undecided = __ballot_sync(kAllLanes, exists && coverage.any_kept && !coverage.all_kept);
    for (; undecided != 0; undecided &= undecided - 1) {
      const int lane = __ffs(undecided) - 1;
      const Coverage seen = inspect_as_warp<Program>(region_at(first + lane * warps));
      if (lane == lane_index()) coverage = seen;
    }
    const bool whole = query_block <= program.queries - region.query.lower &&
                       key_block <= program.keys - region.key.lower;
    if (exists) {
      block_state(program.blocks, region.batch, region.head, region.query.lower / query_block,
                  region.key.lower / key_block) = !coverage.any_kept           ? kEmptyBlock
                                                  : coverage.all_kept && whole ? kFullBlock
                                                                               : kPartialBlock;
    }
  }
}

}  // namespace keel::attention::cuda
