// Products of a 2:4 sparse FP8 matrix and a dense one on Hopper's tensor cores, 128 terms at a
// time.
#pragma once

#include "device/bits.cuh"
#include "device/float8.cuh"
#include "device/wgmma.cuh"

namespace keel::device {

inline constexpr int kSparseTerms = 128;

// The kept half of 128 columns, under the 64-byte swizzle.
struct alignas(1024) KeptValues {
  u8 rows[kWarpgroupRows][kSparseTerms / 2];

  KEEL_DEVICE u64 descriptor(int step) const {
    constexpr u64 kEightRowStride = u64{8 * sizeof(rows[0]) / 16} << 32;
    constexpr u64 kSwizzle64 = u64{2} << 62;
    return kSwizzle64 | kEightRowStride | (shared_address(this) % (1 << 18) / 16 + step * 2);
  }
};

// A thread's share of the positions of those values: a nibble for each group of four columns.
struct KeptPositions {
  u32 steps[2];

  // `tile` has 16 bytes for each row of the weight, eight such rows to one of its own. In a quad,
  // odd lanes take the lower row, and the last two lanes the second 32 columns of a step.
  template <int kRows>
  KEEL_DEVICE static KeptPositions read(const SharedTile<kRows, kPanelColumns>& tile,
                                        int first_row) {
    const u32 lane = lane_index();
    const auto* words = static_cast<const u32*>(
        __cvta_shared_to_generic(tile.address(first_row / 8 + lane % 2, lane / 4 * 8)));
    return {{words[lane / 2 % 2], words[2 + lane / 2 % 2]}};
  }
};

namespace detail {

// clang-format off
#define KEEL_SPARSE_TYPED(n, TypeA, TypeB, types, tail)                                       \
  if constexpr (kColumns == (n) && kSame<A, TypeA> && kSame<B, TypeB>)                        \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #n "k64.f32." types                   \
                 KEEL_ACCUMULATOR_NAMES(n) tail ", 1, 1;"                                     \
                 : KEEL_ACCUMULATOR(n) : "l"(a), "l"(b), "r"(positions), "n"(kAdd))
#define KEEL_SPARSE(n, tail)                                        \
  KEEL_SPARSE_TYPED(n, Float8E4M3, Float8E4M3, "e4m3.e4m3", tail);  \
  KEEL_SPARSE_TYPED(n, Float8E4M3, Float8E5M2, "e4m3.e5m2", tail);  \
  KEEL_SPARSE_TYPED(n, Float8E5M2, Float8E4M3, "e5m2.e4m3", tail);  \
  KEEL_SPARSE_TYPED(n, Float8E5M2, Float8E5M2, "e5m2.e5m2", tail)

template <class A, class B, int kAdd, int kColumns>
KEEL_DEVICE void sparse_wgmma(Accumulator<kColumns>& d, u64 a, u32 positions, u64 b) {
  static_assert((kColumns % 32 == 0 && kColumns <= 192) || kColumns == 16 || kColumns == 112 ||
                kColumns == 256);
  KEEL_SPARSE(16, "%8, %9, %10, 0, %11");
  KEEL_SPARSE(32, "%16, %17, %18, 0, %19");
  KEEL_SPARSE(64, "%32, %33, %34, 0, %35");
  KEEL_SPARSE(96, "%48, %49, %50, 0, %51");
  KEEL_SPARSE(112, "%56, %57, %58, 0, %59");
  KEEL_SPARSE(128, "%64, %65, %66, 0, %67");
  KEEL_SPARSE(160, "%80, %81, %82, 0, %83");
  KEEL_SPARSE(192, "%96, %97, %98, 0, %99");
  KEEL_SPARSE(256, "%128, %129, %130, 0, %131");
}
// clang-format on

}  // namespace detail

// Starts d = a b^T, or with `kAdd` d += a b^T. Each row of `b` is 128 bytes. `finish` completes it.
template <class A, class B, bool kAdd, int kColumns>
KEEL_DEVICE void start_sparse_product(Accumulator<kColumns>& d, const KeptValues& a,
                                      KeptPositions positions,
                                      const SharedTile<kColumns, kPanelColumns>& b) {
  // Here and not in `read`. Otherwise positions that are read ahead would land in the registers of
  // products in flight, and ptxas would serialise those.
#pragma unroll
  for (u32& step : positions.steps) step = without_zero_nibbles(step);
  if constexpr (kAdd) detail::pin(d);
  asm volatile("wgmma.fence.sync.aligned;"
               : "+r"(positions.steps[0]), "+r"(positions.steps[1])::"memory");
  detail::sparse_wgmma<A, B, int{kAdd}>(d, a.descriptor(0), positions.steps[0],
                                        rows_of(b).descriptor(0));
  detail::sparse_wgmma<A, B, 1>(d, a.descriptor(1), positions.steps[1], rows_of(b).descriptor(2));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace keel::device
