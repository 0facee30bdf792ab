// Beyond one block: clusters, and the overlap of one kernel's start with the end of the last.
#pragma once

#include "device/types.cuh"

namespace keel::device {

// Where a shared address of this block lies in another block of the cluster.
KEEL_DEVICE u32 address_in(u32 block, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

KEEL_DEVICE float4 read_from(u32 block, const float4& twin) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in(block, shared_address(&twin)))
               : "memory");
  return value;
}

// Waits for all the threads of the cluster that have not exited, and orders memory among them.
KEEL_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same, without waiting for this thread's writes to land.
KEEL_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Shows this thread's newly initialised barriers to the cluster, once it has met.
KEEL_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Lets the stream's next kernel start, if it was launched to start early. Before Hopper none is.
KEEL_DEVICE void admit_next_kernel() {
  if constexpr (kLevel >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

KEEL_DEVICE void await_previous_kernel() {
  if constexpr (kLevel >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace keel::device
