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
  u32 panel_stride = kPanelBytes;  // From one 64 of the result's columns to the next, in bytes.

  // The matrix descriptor of the 16 terms of one step. Its fields count units of 16 bytes.
  KEEL_DEVICE u64 descriptor(int step) const {
    constexpr u64 kEightRowStride = u64{8 * kPanelRowBytes / 16} << 32;
    constexpr u64 kSwizzle128 = u64{1} << 62;
    const u32 offset =
        kAlongRows ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return kSwizzle128 | kEightRowStride |
           (address % (1 << 18) / 16 + (offset / 16 + (panel_stride / 16 << 16)));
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

// The same operand, whose descriptors the compiler then works out anew. If it shared them with an
// earlier product, they would hold registers all the way between.
template <class Operand>
KEEL_DEVICE Operand afresh(Operand operand) {
  if constexpr (requires { operand.address; }) asm volatile("" : "+r"(operand.address));
  return operand;
}

namespace detail {

// Inline PTX needs every register spelled out. KEEL_N<n>(first, next) applies its arguments to the
// numbers of an n-wide accumulator's registers, eight at a time.
// clang-format off
#define KEEL_N16(first, next) first(0, 1, 2, 3, 4, 5, 6, 7)
#define KEEL_N32(first, next) KEEL_N16(first, next) next(8, 9, 10, 11, 12, 13, 14, 15)
#define KEEL_N48(first, next) KEEL_N32(first, next) next(16, 17, 18, 19, 20, 21, 22, 23)
#define KEEL_N64(first, next) KEEL_N48(first, next) next(24, 25, 26, 27, 28, 29, 30, 31)
#define KEEL_N80(first, next) KEEL_N64(first, next) next(32, 33, 34, 35, 36, 37, 38, 39)
#define KEEL_N96(first, next) KEEL_N80(first, next) next(40, 41, 42, 43, 44, 45, 46, 47)
#define KEEL_N112(first, next) KEEL_N96(first, next) next(48, 49, 50, 51, 52, 53, 54, 55)
#define KEEL_N128(first, next) KEEL_N112(first, next) next(56, 57, 58, 59, 60, 61, 62, 63)
#define KEEL_N160(first, next) KEEL_N128(first, next) next(64, 65, 66, 67, 68, 69, 70, 71) \
                                                      next(72, 73, 74, 75, 76, 77, 78, 79)
#define KEEL_N192(first, next) KEEL_N160(first, next) next(80, 81, 82, 83, 84, 85, 86, 87) \
                                                      next(88, 89, 90, 91, 92, 93, 94, 95)
#define KEEL_N224(first, next) KEEL_N192(first, next) next(96, 97, 98, 99, 100, 101, 102, 103) \
                                                      next(104, 105, 106, 107, 108, 109, 110, 111)
#define KEEL_N256(first, next) KEEL_N224(first, next) next(112, 113, 114, 115, 116, 117, 118, 119) \
                                                      next(120, 121, 122, 123, 124, 125, 126, 127)

#define KEEL_NAMES(i, j, k, l, m, n, o, p) "%" #i ",%" #j ",%" #k ",%" #l ",%" #m ",%" #n ",%" #o ",%" #p
#define KEEL_SUMS(i, j, k, l, m, n, o, p) \
  "+f"(d.values[i]), "+f"(d.values[j]), "+f"(d.values[k]), "+f"(d.values[l]), \
  "+f"(d.values[m]), "+f"(d.values[n]), "+f"(d.values[o]), "+f"(d.values[p])
#define KEEL_MORE_NAMES(...) "," KEEL_NAMES(__VA_ARGS__)
#define KEEL_MORE_SUMS(...) , KEEL_SUMS(__VA_ARGS__)
#define KEEL_ACCUMULATOR_NAMES(n) " {" KEEL_N##n(KEEL_NAMES, KEEL_MORE_NAMES) "}, "
#define KEEL_ACCUMULATOR(n) KEEL_N##n(KEEL_SUMS, KEEL_MORE_SUMS)

// The other operands are numbered after the accumulator, so each shape names their numbers.
#define KEEL_WGMMA_TYPED(n, Type, type, tail)                                        \
  if constexpr (kColumns == (n) && kSame<Element, Type>)                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type     \
                 KEEL_ACCUMULATOR_NAMES(n) tail ";" : KEEL_ACCUMULATOR(n) : KEEL_INPUTS)
#define KEEL_WGMMA(n, tail) \
  KEEL_WGMMA_TYPED(n, BFloat16, "bf16", tail); KEEL_WGMMA_TYPED(n, Float16, "f16", tail)

template <class Element, int kAdd, int kColumns, int kRowsA, int kColumnsA, bool kAlongRowsA, class B>
KEEL_DEVICE void wgmma(Accumulator<kColumns>& d, SharedOperand<kRowsA, kColumnsA, kAlongRowsA> a,
                       B b, int step) {
  static_assert(kColumns <= 128);
#define KEEL_INPUTS "l"(a.descriptor(step)), "l"(b.descriptor(step)), "n"(kAdd), \
                    "n"(int{kAlongRowsA}), "n"(B::kTransposed)
  KEEL_WGMMA(16, "%8, %9, %10, 1, 1, %11, %12");
  KEEL_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20");
  KEEL_WGMMA(48, "%24, %25, %26, 1, 1, %27, %28");
  KEEL_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36");
  KEEL_WGMMA(80, "%40, %41, %42, 1, 1, %43, %44");
  KEEL_WGMMA(96, "%48, %49, %50, 1, 1, %51, %52");
  KEEL_WGMMA(112, "%56, %57, %58, 1, 1, %59, %60");
  KEEL_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68");
#undef KEEL_INPUTS
}

template <class Element, int kAdd, int kColumns, int kTerms, class B>
KEEL_DEVICE void wgmma(Accumulator<kColumns>& d, const Fragment<kTerms>& a, B b, int step) {
#define KEEL_INPUTS "r"(a.pairs[4 * step]), "r"(a.pairs[4 * step + 1]), "r"(a.pairs[4 * step + 2]), \
                    "r"(a.pairs[4 * step + 3]), "l"(b.descriptor(step)), "n"(kAdd), "n"(B::kTransposed)
  KEEL_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14");
  KEEL_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22");
  KEEL_WGMMA(48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30");
  KEEL_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38");
  KEEL_WGMMA(80, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46");
  KEEL_WGMMA(96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54");
  KEEL_WGMMA(112, "{%56, %57, %58, %59}, %60, %61, 1, 1, %62");
  KEEL_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70");
  KEEL_WGMMA(160, "{%80, %81, %82, %83}, %84, %85, 1, 1, %86");
  KEEL_WGMMA(192, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102");
  KEEL_WGMMA(224, "{%112, %113, %114, %115}, %116, %117, 1, 1, %118");
  KEEL_WGMMA(256, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134");
#undef KEEL_INPUTS
}
// clang-format on

// Keeps the compiler from moving a use of these registers across the surrounding instructions.
template <int kColumns>
KEEL_DEVICE void pin(Accumulator<kColumns>& d) {
#pragma unroll
  for (int i = 0; i < d.kSize; ++i) asm volatile("" : "+f"(d.values[i]));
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
  static_assert(kColumns <= 256 && kColumns % (kColumns <= 128 ? 16 : 32) == 0);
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
