// wgmma on 8-bit operands. Two neighbouring terms take the place of one 16-bit element, so tiles,
// fragments and descriptors are those of half as many columns. Neither operand can be transposed.
#pragma once

#include "device/wgmma.cuh"

namespace keel::device {

template <int kRows, int kTerms>
using SharedBytes = SharedTile<kRows, kTerms / 2>;

template <int kTerms>
using ByteFragment = Fragment<kTerms / 2>;

// Where `to_bytes` puts a column: a thread's four among every 16 become neighbours. A product is
// the same in any order of its terms, if both operands have that order.
KEEL_DEVICE constexpr int place_among_bytes(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

// `pack(row, four)` makes a word of four elements in one of the thread's two rows.
template <int kColumns>
KEEL_DEVICE ByteFragment<kColumns> to_bytes(const Accumulator<kColumns>& wide, auto pack) {
  ByteFragment<kColumns> bytes;
#pragma unroll
  for (int word = 0; word < kColumns / 8; ++word) {
    const int i = word / 2 * 8 + word % 2 * 2;
    bytes.pairs[word] = pack(word % 2, float4{wide[i], wide[i + 1], wide[i + 4], wide[i + 5]});
  }
  return bytes;
}

// In the layout of an Accumulator<128>.
struct IntegerSums {
  int values[64];
};

namespace detail {

// clang-format off
#define KEEL_INTEGERS(i, j, k, l, m, n, o, p) \
  "+r"(d.values[i]), "+r"(d.values[j]), "+r"(d.values[k]), "+r"(d.values[l]), \
  "+r"(d.values[m]), "+r"(d.values[n]), "+r"(d.values[o]), "+r"(d.values[p])
#define KEEL_MORE_INTEGERS(...) , KEEL_INTEGERS(__VA_ARGS__)

template <int kAdd>
KEEL_DEVICE void int8_wgmma(IntegerSums& d, u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8"
               KEEL_ACCUMULATOR_NAMES(128) "%64, %65, %66;"
               : KEEL_N128(KEEL_INTEGERS, KEEL_MORE_INTEGERS) : "l"(a), "l"(b), "n"(kAdd));
}

// The shape is `wide`, which is `n` and 8 more columns.
#define KEEL_FLOAT8_WGMMA(n, wide, last_sums, tail)                                          \
  if constexpr (kColumns == (wide))                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #wide "k32.f32.e4m3.e4m3 {"             \
                 KEEL_N##n(KEEL_NAMES, KEEL_MORE_NAMES) "," last_sums "}, " tail ", 1, 1;"   \
                 : KEEL_ACCUMULATOR(n), "+f"(d.values[(n) / 2]), "+f"(d.values[(n) / 2 + 1]), \
                   "+f"(d.values[(n) / 2 + 2]), "+f"(d.values[(n) / 2 + 3])                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd))

template <int kAdd, int kColumns>
KEEL_DEVICE void float8_wgmma(Accumulator<kColumns>& d, const u32* a, u64 b) {
  static_assert(kColumns % 32 == 8 && kColumns > 8 && kColumns <= 136);
  KEEL_FLOAT8_WGMMA(32, 40, "%16,%17,%18,%19", "{%20, %21, %22, %23}, %24, %25");
  KEEL_FLOAT8_WGMMA(64, 72, "%32,%33,%34,%35", "{%36, %37, %38, %39}, %40, %41");
  KEEL_FLOAT8_WGMMA(96, 104, "%48,%49,%50,%51", "{%52, %53, %54, %55}, %56, %57");
  KEEL_FLOAT8_WGMMA(128, 136, "%64,%65,%66,%67", "{%68, %69, %70, %71}, %72, %73");
}
// clang-format on

}  // namespace detail

// Starts d = a b^T in int8, which is exact. Both operands come from `rows_of`.
template <class A, class B>
KEEL_DEVICE void start_int8_product(IntegerSums& d, A a, B b) {
  static_assert(A::kSteps == B::kSteps && !A::kTransposed && !B::kTransposed);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  detail::int8_wgmma<0>(d, a.descriptor(0), b.descriptor(0));
#pragma unroll
  for (int step = 1; step < B::kSteps; ++step) {
    detail::int8_wgmma<1>(d, a.descriptor(step), b.descriptor(step));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Like `finish<0>`.
KEEL_DEVICE void finish_int8_product(IntegerSums& d) {
  finish<0>();
#pragma unroll
  for (int& value : d.values) asm volatile("" : "+r"(value));
}

// Starts d = a b^T in float8_e4m3. The tensor cores keep only about 14 bits of these sums, so a
// caller adds up its products in float32.
template <int kColumns, int kPairs, class B>
KEEL_DEVICE void start_float8_product(Accumulator<kColumns>& d, Fragment<kPairs>& a, B b) {
  static_assert(Fragment<kPairs>::kSteps == B::kSteps && !B::kTransposed);
  detail::pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  detail::float8_wgmma<0>(d, a.pairs, b.descriptor(0));
#pragma unroll
  for (int step = 1; step < B::kSteps; ++step) {
    detail::float8_wgmma<1>(d, a.pairs + 4 * step, b.descriptor(step));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace keel::device
