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

// Combines `value` over each run of `kLanes` neighbouring lanes. All of them get the result.
template <int kLanes, class T, class Combine>
KEEL_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <int kLanes>
KEEL_DEVICE float sum_lanes(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return a + b; });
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
