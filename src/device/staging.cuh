// Staging operands of mma.cuh without TMA: from global to shared memory, and on to fragments.
#pragma once

#include "device/types.cuh"

namespace keel::device {

// Starts to copy 16 bytes. Unless `exists`, it writes zeros and reads nothing.
KEEL_DEVICE void start_copy(uint4& shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&shared)),
               "l"(global), "r"(exists ? 16 : 0)
               : "memory");
}

// Makes one group of the copies that this thread has started since the last call.
KEEL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kPending` groups.
template <int kPending>
KEEL_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m, and lane 4g + t gets
// columns 2t and 2t + 1 of row g of each.
KEEL_DEVICE uint4 load_fragments(const uint4& row) {
  uint4 result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(shared_address(&row))
               : "memory");
  return result;
}

// The same, with each matrix transposed.
KEEL_DEVICE uint4 load_transposed_fragments(const uint4& row) {
  uint4 result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(shared_address(&row))
               : "memory");
  return result;
}

}  // namespace keel::device
