// The two 8-bit float formats. Cards before Ada have no instruction for them, so each conversion is
// also written out in integer arithmetic, which the host can run too.
#pragma once

#include "device/bits.cuh"

namespace keel::device {

// Four values in float16, two to a register, in order.
struct WidePairs {
  u32 low;
  u32 high;
};

// To nearest, halves to even, and saturated. NaN becomes 0x7f.
template <class Format>
KEEL_DEVICE u32 round_to_float8(float value) {
  constexpr int kDropped = 23 - Format::kMantissaBits;
  constexpr u32 kRebias = u32{127 - Format::kBias} << 23;
  constexpr u32 kLeastNormal = kRebias + (1 << 23);
  // Its last bit is worth the least subnormal, so the addition rounds to a multiple of that.
  constexpr u32 kAnchor = kLeastNormal + (kDropped << 23);

  const u32 bits = __builtin_bit_cast(u32, value);
  const u32 magnitude = min(bits & 0x7fffffff, __builtin_bit_cast(u32, Format::kLargest));
  const float anchored = __builtin_bit_cast(float, magnitude) + __builtin_bit_cast(float, kAnchor);
  const u32 subnormal = __builtin_bit_cast(u32, anchored) - kAnchor;
  const u32 half = (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  const u32 normal = (magnitude - kRebias + half) >> kDropped;
  const u32 code = (magnitude < kLeastNormal ? subnormal : normal) | (bits >> 24 & 0x80);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7f : code;
}

// In both formats, `pack` rounds as above and puts `low` at the lower address. `widen` is exact: it
// gives each of four values divided by `kWideUnit`.
struct Float8E4M3 {
  static constexpr int kMantissaBits = 3;
  static constexpr int kBias = 7;
  static constexpr float kLargest = 448;
  static constexpr float kWideUnit = 256;  // The exponent keeps its bits, under a bias of 15.

  KEEL_DEVICE static u16 pack(float low, float high) {
#if defined(__CUDACC__) && KEEL_LEVEL >= 89
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return u16(round_to_float8<Float8E4M3>(low) | round_to_float8<Float8E4M3>(high) << 8);
#endif
  }

  // A magnitude moves down a bit, below a fifth exponent bit that only NaN sets. The four upper
  // bytes are made at once, and so are the lower ones.
  KEEL_DEVICE static WidePairs widen(u32 codes) {
    constexpr u32 kTops = 0x80808080;
    const u32 carried = (codes & ~kTops) + 0x01010101;
    const u32 magnitudes = select_bits<kTops>(carried, codes);
    const u32 upper = select_bits<kTops>(codes, magnitudes >> 1);
    const u32 lower = codes << 7 & kTops;
    return {__byte_perm(lower, upper, 0x5140), __byte_perm(lower, upper, 0x7362)};
  }
};

struct Float8E5M2 {
  static constexpr int kMantissaBits = 2;
  static constexpr int kBias = 15;
  static constexpr float kLargest = 57344;
  static constexpr float kWideUnit = 1;

  KEEL_DEVICE static u16 pack(float low, float high) {
#if defined(__CUDACC__) && KEEL_LEVEL >= 89
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return u16(round_to_float8<Float8E5M2>(low) | round_to_float8<Float8E5M2>(high) << 8);
#endif
  }

  // It is the upper byte of a float16.
  KEEL_DEVICE static WidePairs widen(u32 codes) {
    return {__byte_perm(0, codes, 0x5040), __byte_perm(0, codes, 0x7060)};
  }
};

}  // namespace keel::device
