// Asynchronous matrix products on Hopper's tensor cores: D (64 x N) = A (64 x K) B (K x N), for
// 16-bit operands. All four warps of a warpgroup make each call together.
#pragma once

#include "device/tile.cuh"

namespace keel::device {

// A shared tile as an operand. With `kAlongRows`, the sum runs down the tile's rows; otherwise it
// runs across its columns.
template <int kRows, int kColumns, bool kAlongRows>
struct SharedOperand {
  static constexpr int kSteps = (kAlongRows ? kRows : kColumns) / 16;
  static constexpr int kTransposed = kAlongRows ? 1 : 0;
  static constexpr u32 kPanelBytes = kRows * kPanelRowBytes;

  u32 address;

  // The matrix descriptor of the 16 terms of one step. Its fields count units of 16 bytes.
  KEEL_DEVICE u64 descriptor(int step) const {
    constexpr u32 kPanelStride = kPanelBytes / 16 << 16;
    constexpr u64 kEightRowStride = u64{8 * kPanelRowBytes / 16} << 32;
    constexpr u64 kSwizzle128 = u64{1} << 62;
    const u32 offset =
        kAlongRows ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return kSwizzle128 | kEightRowStride |
           (address % (1 << 18) / 16 + (offset / 16 + kPanelStride));
  }
};

// The tile's rows from `first_row` on, to be summed across the columns.
template <int kRows, int kColumns>
KEEL_DEVICE auto rows_of(const SharedTile<kRows, kColumns>& tile, int first_row = 0) {
  return SharedOperand<kRows, kColumns, false>{shared_address(&tile) + first_row * kPanelRowBytes};
}

// The tile's columns from `first_column` on, to be summed down the rows.
template <int kRows, int kColumns>
KEEL_DEVICE auto columns_of(const SharedTile<kRows, kColumns>& tile, int first_column = 0) {
  return SharedOperand<kRows, kColumns, true>{
      tile.address(0, 0) + first_column / kPanelColumns * kRows * kPanelRowBytes +
      first_column % kPanelColumns * 2};
}

namespace detail {

// Inline PTX needs every register spelled out. The operands that all shapes share are numbered
// after the accumulator, so each shape names their numbers.
// clang-format off
#define KEEL_D8(i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
  "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])
#define KEEL_D_N32 KEEL_D8(0), KEEL_D8(8)
#define KEEL_D_N64 KEEL_D_N32, KEEL_D8(16), KEEL_D8(24)
#define KEEL_D_N128 KEEL_D_N64, KEEL_D8(32), KEEL_D8(40), KEEL_D8(48), KEEL_D8(56)
#define KEEL_D32(i) KEEL_D8(i), KEEL_D8(i + 8), KEEL_D8(i + 16), KEEL_D8(i + 24)
#define KEEL_D_N256 KEEL_D_N128, KEEL_D32(64), KEEL_D32(96)
#define KEEL_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define KEEL_FIRST_TEN "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define KEEL_LIST_N32 KEEL_FIRST_TEN ",%10,%11,%12,%13,%14,%15"
#define KEEL_LIST_N64 KEEL_FIRST_TEN KEEL_TEN(1) KEEL_TEN(2) ",%30,%31"
#define KEEL_LIST_N128 KEEL_FIRST_TEN KEEL_TEN(1) KEEL_TEN(2) KEEL_TEN(3) KEEL_TEN(4) KEEL_TEN(5) ",%60,%61,%62,%63"
#define KEEL_LIST_N256 KEEL_LIST_N128 ",%64,%65,%66,%67,%68,%69" KEEL_TEN(7) KEEL_TEN(8) KEEL_TEN(9) \
  KEEL_TEN(10) KEEL_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define KEEL_WGMMA_TYPED(n, type, tail, ...)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"        \
               KEEL_LIST_N##n "}, " tail ";" : KEEL_D_N##n : __VA_ARGS__)
#define KEEL_WGMMA(n, tail, ...)                                                            \
  if constexpr (kColumns == (n) && kSame<Element, BFloat16>) KEEL_WGMMA_TYPED(n, "bf16", tail, __VA_ARGS__); \
  if constexpr (kColumns == (n) && kSame<Element, Float16>) KEEL_WGMMA_TYPED(n, "f16", tail, __VA_ARGS__)

template <class Element, int kAdd, int kColumns, int kRowsA, int kColumnsA, bool kAlongRowsA, class B>
KEEL_DEVICE void wgmma(Accumulator<kColumns>& d, SharedOperand<kRowsA, kColumnsA, kAlongRowsA> a,
                       B b, int step) {
#define KEEL_INPUTS "l"(a.descriptor(step)), "l"(b.descriptor(step)), "n"(kAdd), \
                    "n"(int{kAlongRowsA}), "n"(B::kTransposed)
  KEEL_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20", KEEL_INPUTS);
  KEEL_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", KEEL_INPUTS);
  KEEL_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", KEEL_INPUTS);
#undef KEEL_INPUTS
}

template <class Element, int kAdd, int kColumns, int kTerms, class B>
KEEL_DEVICE void wgmma(Accumulator<kColumns>& d, const Fragment<kTerms>& a, B b, int step) {
#define KEEL_INPUTS "r"(a.pairs[4 * step]), "r"(a.pairs[4 * step + 1]), "r"(a.pairs[4 * step + 2]), \
                    "r"(a.pairs[4 * step + 3]), "l"(b.descriptor(step)), "n"(kAdd), "n"(B::kTransposed)
  KEEL_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", KEEL_INPUTS);
  KEEL_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", KEEL_INPUTS);
  KEEL_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", KEEL_INPUTS);
  KEEL_WGMMA(256, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134", KEEL_INPUTS);
#undef KEEL_INPUTS
}
// clang-format on

// Keeps the compiler from moving a use of these registers across the surrounding instructions.
template <int kColumns>
KEEL_DEVICE void pin(Accumulator<kColumns>& d) {
#pragma unroll
  for (float& value : d.values) asm volatile("" : "+f"(value));
}

template <int kColumns>
KEEL_DEVICE void pin(Fragment<kColumns>& a) {
#pragma unroll
  for (u32& pair : a.pairs) asm volatile("" : "+r"(pair));
}

template <int kRows, int kColumns, bool kAlongRows>
KEEL_DEVICE void pin(SharedOperand<kRows, kColumns, kAlongRows>&) {}

template <class Element, int kAdd, int kColumns, class A, class B>
KEEL_DEVICE void start(Accumulator<kColumns>& d, A& a, B b) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128 ||
                (kColumns == 256 && kSame<A, Fragment<16 * A::kSteps>>));
  static_assert(A::kSteps == B::kSteps, "the operands must have equally many terms");
  if constexpr (kAdd != 0) pin(d);
  pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<Element, kAdd>(d, a, b, 0);
#pragma unroll
  for (int step = 1; step < B::kSteps; ++step) wgmma<Element, 1>(d, a, b, step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace detail

// Start d = a b, or d += a b. Neither `d` nor a Fragment `a` may be touched until `finish`.
template <class Element, int kColumns, class A, class B>
KEEL_DEVICE void start_product(Accumulator<kColumns>& d, A&& a, B b) {
  detail::start<Element, 0>(d, a, b);
}

template <class Element, int kColumns, class A, class B>
KEEL_DEVICE void start_adding_product(Accumulator<kColumns>& d, A&& a, B b) {
  detail::start<Element, 1>(d, a, b);
}

// Waits for all products but the `kLater` last started. `results` are the ones that this completes.
template <int kLater, class... Results>
KEEL_DEVICE void finish(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  (detail::pin(results), ...);
}

}  // namespace keel::device
