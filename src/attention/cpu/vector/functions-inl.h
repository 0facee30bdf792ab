// Exponentials, logarithms and the like, within 4 ulps.
#if defined(KEEL_ATTENTION_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ATTENTION_FUNCTIONS_INL_H
#undef KEEL_ATTENTION_FUNCTIONS_INL_H
#else
#define KEEL_ATTENTION_FUNCTIONS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

// A minimax fit of 2^f on [-1/2, 1/2], with a relative error under 2e-8.
HWY_INLINE Floats exp2_of_fraction(Floats fraction) {
  Floats power = splat(0.00015353362F);
  power = hn::MulAdd(power, fraction, splat(0.0013398875F));
  power = hn::MulAdd(power, fraction, splat(0.00961843692F));
  power = hn::MulAdd(power, fraction, splat(0.0555033237F));
  power = hn::MulAdd(power, fraction, splat(0.240226477F));
  power = hn::MulAdd(power, fraction, splat(0.693147182F));
  return hn::MulAdd(power, fraction, splat(1));
}

// exp(x) for x that is at most about 0. NaN stays NaN, and what would be denormal is 0.
HWY_INLINE Floats exp_of_negative(Floats x) {
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats log2e = splat(std::numbers::log2e_v<float>);
  const Floats rounded = hn::MulAdd(x, log2e, rounder);
  const Floats fraction = hn::MulAdd(x, log2e, hn::Sub(rounder, rounded));
  const Floats power = exp2_of_fraction(fraction);

  const hn::RebindToUnsigned<FloatTag> bits;
  const Floats scale = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(bits, rounded)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(power, scale));
}

// Replaces the lanes of `result` whose `x` is outside the domain. It is done lane by lane so that
// no result depends on its neighbours.
HWY_NOINLINE inline Floats patch_lanes(Floats x, Floats result, float lowest, float highest,
                                       float (*exact)(float)) {
  std::array<float, kLanes> inputs;
  std::array<float, kLanes> results;
  store(x, inputs.data());
  store(result, results.data());
  for (int lane = 0; lane < kLanes; ++lane) {
    const bool inside = lowest <= inputs[lane] && inputs[lane] <= highest;  // False for NaN.
    if (!inside) results[lane] = exact(inputs[lane]);
  }
  return load(results.data());
}

// Highway's functions hold only on a domain. The C library takes what lies outside, NaN included.
HWY_INLINE Floats on_domain(Floats x, Floats result, float lowest, float highest,
                            float (*exact)(float)) {
  const auto inside = hn::And(hn::Ge(x, splat(lowest)), hn::Le(x, splat(highest)));
  return hn::AllTrue(kFloats, inside) ? result : patch_lanes(x, result, lowest, highest, exact);
}

// For x up to 127. The exponent is applied in two halves, so that the result may be denormal.
HWY_INLINE Floats power_of_two(Floats x) {
  const Floats clamped = hn::Max(x, splat(-160));
  const Floats whole = hn::Round(clamped);
  const Ints exponent = hn::NearestInt(whole);
  const Ints half = hn::ShiftRight<1>(exponent);
  const auto two_to = [](Ints n) HWY_ATTR {
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::Add(n, hn::Set(kInts, 127))));
  };
  const Floats rest = exp2_of_fraction(hn::Sub(clamped, whole));
  return hn::Mul(hn::Mul(rest, two_to(half)), two_to(hn::Sub(exponent, half)));
}

// Highway's sine and cosine can pass 1 by an ulp, which would make sqrt(1 - cos^2) NaN.
HWY_INLINE Floats within_one(Floats x) { return hn::Min(hn::Max(x, splat(-1)), splat(1)); }

inline constexpr float kHuge = 1e30F;
inline constexpr float kLargestAngle = 39000;

HWY_INLINE Floats exp(Floats x) { return on_domain(x, hn::Exp(kFloats, x), -kHuge, 88, ::expf); }

HWY_INLINE Floats exp2(Floats x) { return on_domain(x, power_of_two(x), -kHuge, 127, ::exp2f); }

HWY_INLINE Floats expm1(Floats x) {
  return on_domain(x, hn::Expm1(kFloats, x), -kHuge, 88, ::expm1f);
}

HWY_INLINE Floats log(Floats x) {
  return on_domain(x, hn::Log(kFloats, x), std::numeric_limits<float>::min(), kHuge, ::logf);
}

HWY_INLINE Floats log1p(Floats x) {
  return on_domain(x, hn::Log1p(kFloats, x), 0, kHuge, ::log1pf);
}

HWY_INLINE Floats sin(Floats x) {
  return on_domain(x, within_one(hn::Sin(kFloats, x)), -kLargestAngle, kLargestAngle, ::sinf);
}

HWY_INLINE Floats cos(Floats x) {
  return on_domain(x, within_one(hn::Cos(kFloats, x)), -kLargestAngle, kLargestAngle, ::cosf);
}

HWY_INLINE Floats tanh(Floats x) {
  return on_domain(x, hn::Tanh(kFloats, x), -kHuge, kHuge, ::tanhf);
}

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
