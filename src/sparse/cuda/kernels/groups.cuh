// Cuts the groups of a grouped product into tiles of tokens, so that the host never sees an offset.
#pragma once

#include "device/fault.cuh"
#include "device/grid.cuh"
#include "device/warp.cuh"
#include "sparse/cuda/kernels/output.cuh"

namespace keel::sparse::cuda {

KEEL_DEVICE int end_of(const GroupArguments& arguments, int group) {
  const Vector& offsets = arguments.offsets;
  return group < 0 ? 0 : static_cast<const int*>(offsets.data)[group * offsets.stride];
}

// In the whole block.
KEEL_DEVICE bool has_wrong_offset(const GroupArguments& arguments) {
  bool is_wrong = false;
  for (int group = threadIdx.x; group < arguments.groups; group += kPackingThreads) {
    const int end = end_of(arguments, group);
    const int least = group == arguments.groups - 1 ? arguments.tokens : 0;
    if (end < max(least, end_of(arguments, group - 1)) || end > arguments.tokens) {
      report(arguments.faults, FaultKind::kGroupEnd, end, arguments.tokens);
      is_wrong = true;
    }
  }
  return __syncthreads_or(is_wrong);
}

// Over this lane and those below it.
KEEL_DEVICE int running_sum(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// One block. Its first warp takes 32 groups at a time.
KEEL_DEVICE void list_tiles(const GroupArguments& arguments) {
  admit_next_kernel();
  await_previous_kernel();
  int count = 0;
  if (has_wrong_offset(arguments)) {
    constexpr u16 kNaNBits = 0xffff;  // In every format.
    for (i64 i = threadIdx.x; i < arguments.output_bytes / 2; i += kPackingThreads) {
      static_cast<u16*>(arguments.output)[i] = kNaNBits;
    }
  } else if (threadIdx.x < kWarpSize) {
    for (int first = 0; first < arguments.groups; first += kWarpSize) {
      const int group = first + lane_index();
      const int start = end_of(arguments, min(group, arguments.groups) - 1);
      const int end = end_of(arguments, min(group, arguments.groups - 1));
      const int tiles = ceil_div(end - start, arguments.tile_tokens);
      const int until = count + running_sum(tiles);
      for (int i = 0; i < tiles; ++i) {
        arguments.list.tiles[until - tiles + i] = {start + i * arguments.tile_tokens, end, group};
      }
      count = __shfl_sync(kAllLanes, until, kWarpSize - 1);
    }
  }
  if (threadIdx.x == 0) *arguments.list.count = count;
}

}  // namespace keel::sparse::cuda
