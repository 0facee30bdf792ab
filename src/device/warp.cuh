// Warps and warpgroups: who am I, and exchanges between lanes.
#pragma once

#include "device/types.cuh"

namespace keel::device {

inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kWarpgroupSize = kWarpsPerGroup * kWarpSize;

// Tells the compiler that all lanes hold the same value, so that it and what follows from it can
// live in uniform registers. wgmma and TMA take their addresses from those.
template <class T>
KEEL_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

KEEL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
KEEL_DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

// For rare paths inside a hot loop. The compiler cannot hoist what follows from this one out of the
// loop, where it would hold registers throughout.
KEEL_DEVICE int lane_index_here() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpSize);
}

// True in one lane of a converged warp, and always in the same one.
KEEL_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// The warp meets again after it, which lets the compiler keep what follows in uniform registers.
template <class Work>
KEEL_DEVICE void in_one_lane(Work work) {
  if (elect_one()) work();
  __syncwarp();
}

// Combines `value` over the lanes that lie `kApart` apart in each run of `kLanes` neighbouring
// ones. All of them get the result.
template <int kLanes, int kApart = 1, class T, class Combine>
KEEL_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = kApart; step < kLanes; step *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <int kLanes, int kApart = 1, class T>
KEEL_DEVICE T sum_lanes(T value) {
  return reduce_lanes<kLanes, kApart>(value, [](T a, T b) { return a + b; });
}

// It passes over a NaN.
template <int kLanes>
KEEL_DEVICE float max_lanes(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// Calls `visit(i)` in one warp of the grid for each i below `count`. A block has `kThreads`.
template <int kThreads, class Visit>
KEEL_DEVICE void for_each_in_warps(i64 count, Visit visit) {
  constexpr int kWarps = kThreads / kWarpSize;
#pragma unroll 1
  for (i64 i = blockIdx.x * kWarps + warp_index(); i < count; i += gridDim.x * kWarps) visit(i);
}

// A warpgroup gives up registers, or claims those that another gave up.
template <int kRegisters>
KEEL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
KEEL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace keel::device
