// Synchronous products whose left operand is 2:4 sparse: a warp adds a (16 x K) b (K x 8) to d.
//
// With g = lane / 4 and t = lane % 4, the registers of `a` alternate between rows g and g + 8, and
// those of `b` are of column g. A group is four terms, of which `a` has two. `positions` has a
// nibble for each group, in which the first position is the smaller.
#pragma once

#include "device/float8.cuh"
#include "device/types.cuh"

namespace keel::device {

#define KEEL_SPARSE_MMA(shape, left, right, selector)                                        \
  asm("mma.sp::ordered_metadata.sync.aligned." shape ".row.col.f32." left "." right          \
      ".f32"                                                                                 \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w),      \
        "r"(positions), "n"(selector))

// K is 32. `a` holds groups t and 4 + t, and register i of `b` half t % 2 of group 2i + t / 2.
// The positions come from the lanes with t / 2 == `kPair`: those of groups 4 (t % 2) and on, with
// row g in the low half and row g + 8 in the high one.
template <int kPair>
KEEL_DEVICE void sparse_mma_float16(float (&d)[4], uint4 a, uint4 b, u32 positions) {
  KEEL_SPARSE_MMA("m16n8k32", "f16", "f16", kPair);
}

// K is 64. `a` holds groups 2t and 2t + 1, then the same 8 further on, and register i of `b` group
// 4i + t. A lane has the positions of row g + 8 (t % 2), for groups 8 (t / 2) and on.
template <class Left, class Right>
KEEL_DEVICE void sparse_mma_float8(float (&d)[4], uint4 a, uint4 b, u32 positions) {
  if constexpr (kSame<Left, Float8E4M3> && kSame<Right, Float8E4M3>) {
    KEEL_SPARSE_MMA("m16n8k64", "e4m3", "e4m3", 0);
  } else if constexpr (kSame<Left, Float8E4M3>) {
    KEEL_SPARSE_MMA("m16n8k64", "e4m3", "e5m2", 0);
  } else if constexpr (kSame<Right, Float8E4M3>) {
    KEEL_SPARSE_MMA("m16n8k64", "e5m2", "e4m3", 0);
  } else {
    KEEL_SPARSE_MMA("m16n8k64", "e5m2", "e5m2", 0);
  }
}

#undef KEEL_SPARSE_MMA

}  // namespace keel::device
