// Synchronous products on the tensor cores: a warp adds a (16 x K) b (K x 8) to d.
//
// With g = lane / 4 and t = lane % 4, a thread holds d at rows g and g + 8, columns 2t and 2t + 1.
// Its registers of `a` alternate between those rows, and those of `b` are of column g. In both, a
// register holds the thread's share of the first half of the terms, and the next of the second.
#pragma once

#include "device/types.cuh"

namespace keel::device {

#define KEEL_MMA(shape, sums, terms, d_kind, kind, a0, a1, a2, a3, b0, b1)    \
  asm("mma.sync.aligned." shape ".row.col." sums "." terms "." terms "." sums \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
      : d_kind(d[0]), d_kind(d[1]), d_kind(d[2]), d_kind(d[3])                \
      : kind(a0), kind(a1), kind(a2), kind(a3), kind(b0), kind(b1))

// K is 16.
template <class Element>
KEEL_DEVICE void mma(float (&d)[4], uint4 a, uint2 b) {
  if constexpr (kSame<Element, BFloat16>) {
    KEEL_MMA("m16n8k16", "f32", "bf16", "+f", "r", a.x, a.y, a.z, a.w, b.x, b.y);
  } else {
    KEEL_MMA("m16n8k16", "f32", "f16", "+f", "r", a.x, a.y, a.z, a.w, b.x, b.y);
  }
}

// K is 8. The operands are float32 bits, of which the last 13 are ignored.
KEEL_DEVICE void mma_tf32(float (&d)[4], uint4 a, uint2 b) {
  KEEL_MMA("m16n8k8", "f32", "tf32", "+f", "r", a.x, a.y, a.z, a.w, b.x, b.y);
}

// K is 8. The operands are float32 bits, so each product is exact.
KEEL_DEVICE void mma_float64(double (&d)[4], uint4 a, uint2 b) {
  const auto wide = [](u32 bits) { return double{__uint_as_float(bits)}; };
  if constexpr (kLevel >= 90) {
    KEEL_MMA("m16n8k8", "f64", "f64", "+d", "d", wide(a.x), wide(a.y), wide(a.z), wide(a.w),
             wide(b.x), wide(b.y));
  } else {
    const auto add_quarter = [&](double* row, u32 left, u32 right) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(row[0]), "+d"(row[1])
          : "d"(wide(left)), "d"(wide(right)));
    };
    add_quarter(d, a.x, b.x);
    add_quarter(d + 2, a.y, b.x);
    add_quarter(d, a.z, b.y);
    add_quarter(d + 2, a.w, b.y);
  }
}

#undef KEEL_MMA

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m, and lane 4g + t gets
// columns 2t and 2t + 1 of row g of each.
KEEL_DEVICE uint4 load_fragments(u32 row) {
  uint4 result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(row)
               : "memory");
  return result;
}

// The same, with each matrix transposed.
KEEL_DEVICE uint4 load_transposed_fragments(u32 row) {
  uint4 result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(row)
               : "memory");
  return result;
}

KEEL_DEVICE uint4 load_fragments(const uint4& row) { return load_fragments(shared_address(&row)); }

KEEL_DEVICE uint4 load_transposed_fragments(const uint4& row) {
  return load_transposed_fragments(shared_address(&row));
}

// To nearest. Ties go to even from Hopper on, and away from zero before it.
KEEL_DEVICE u32 round_to_tf32(float value) {
  u32 bits;
  if constexpr (kLevel >= 90) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  }
  return bits;
}

// For a product of floats that are each split into a leading and a trailing TF32 number. An
// infinite operand spoils the terms with a trailing one, and the leading product alone is then
// right.
KEEL_DEVICE float usable_correction(float terms) { return fabsf(terms) < kInfinity ? terms : 0; }

}  // namespace keel::device
