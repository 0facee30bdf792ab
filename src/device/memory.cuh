// Guarded accesses to global memory. A predicate in place of a branch lets the compiler keep many
// of them in flight, where it would otherwise wait for each before it reached the next.
#pragma once

#include "device/types.cuh"

namespace keel::device {

#define KEEL_IF(guard, instruction) \
  "{ .reg .pred p; setp.ne.u32 p, " guard ", 0; @p " instruction "; }"

// Reads `kBytes` into the low end of `words`, or leaves them as they are.
template <int kBytes>
KEEL_DEVICE void load_if(bool wanted, u32* words, const void* from) {
  const u32 guard = wanted;
  if constexpr (kBytes == 16) {
    asm volatile(KEEL_IF("%5", "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "r"(guard));
  } else if constexpr (kBytes == 8) {
    asm volatile(KEEL_IF("%3", "ld.global.v2.u32 {%0, %1}, [%2]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(from), "r"(guard));
  } else {
    asm volatile(KEEL_IF("%2", "ld.global.u%3 %0, [%1]")
                 : "+r"(words[0])
                 : "l"(from), "r"(guard), "n"(8 * kBytes));
  }
}

// For what will not be read again soon.
template <int kBytes>
KEEL_DEVICE void store_if(bool wanted, void* to, const u32* words) {
  const u32 guard = wanted;
  if constexpr (kBytes == 16) {
    asm volatile(KEEL_IF("%1", "st.global.cs.v4.u32 [%0], {%2, %3, %4, %5}")::"l"(to), "r"(guard),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else if constexpr (kBytes == 8) {
    asm volatile(KEEL_IF("%1", "st.global.cs.v2.u32 [%0], {%2, %3}")::"l"(to), "r"(guard),
                 "r"(words[0]), "r"(words[1]));
  } else {
    asm volatile(KEEL_IF("%1", "st.global.u%3 [%0], %2")::"l"(to), "r"(guard), "r"(words[0]),
                 "n"(8 * kBytes));
  }
}

KEEL_DEVICE void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

KEEL_DEVICE void prefetch_if(bool wanted, const void* from) {
  asm volatile(KEEL_IF("%1", "prefetch.global.L2 [%0]")::"l"(from), "r"(u32{wanted}));
}

#undef KEEL_IF

// A counter that other thread blocks advance. What they wrote before is visible after.
KEEL_DEVICE u32 read_counter(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

KEEL_DEVICE void advance_counter(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

KEEL_DEVICE void write_counter(u32* counter, u32 count) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// Atomically, in global memory.
KEEL_DEVICE void add_without_waiting(float* to, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(term));
}

KEEL_DEVICE void add_without_waiting(i64* to, i64 term) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(to), "l"(term));
}

// Adds to two neighbouring floats, each atomically, without waiting.
KEEL_DEVICE void add_pair(float* to, float first, float second) {
  if constexpr (kLevel >= 90) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second));
  } else {
    add_without_waiting(to, first);
    add_without_waiting(to + 1, second);
  }
}

// Starts a copy of 4 or 16 bytes to shared memory, or of zeros in their place.
template <int kBytes>
KEEL_DEVICE void start_copy(bool exists, u32 to, const void* from) {
  const u32 bytes = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes));
  }
}

KEEL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's groups of copies, but for the `kLater` last.
template <int kLater>
KEEL_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
}

}  // namespace keel::device
