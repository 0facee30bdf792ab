// The sigmoid, tanh and exp, within 4 ulps, for every input. Highway's hold only on a domain.
#if defined(KEEL_RNN_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_RNN_ACTIVATIONS_INL_H
#undef KEEL_RNN_ACTIVATIONS_INL_H
#else
#define KEEL_RNN_ACTIVATIONS_INL_H
#endif

#include <array>
#include <limits>
#include <numbers>

#include "base/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::rnn::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

// 1/1!, 1/2!, ...: enough of the series of expm1(r) / r for |r| up to ln(2) / 2.
template <typename Real>
inline constexpr auto kSeries = [] {
  std::array<Real, sizeof(Real) == 4 ? 7 : 13> terms{};
  double factorial = 1;
  for (size_t i = 0; i < terms.size(); ++i) terms[i] = 1 / (factorial *= i + 1);
  return terms;
}();

// exp(x) = scale * (1 + excess) for x <= 0, in a form that also gives exp(x) - 1 without
// cancellation. NaN stays NaN, and what would be denormal is 0.
template <typename Real>
HWY_INLINE void split_exp(VectorOf<Real> x, VectorOf<Real>& scale, VectorOf<Real>& excess) {
  constexpr auto& kTag = kTagOf<Real>;
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  // The first part is short enough that its multiples are exact.
  constexpr Real kLn2High = 0.693359375;
  constexpr Real kLn2Low = -2.1219444005469058e-4;

  const auto lowest = hn::Set(kTag, -kBias * std::numbers::ln2_v<Real>);
  x = hn::IfThenElse(hn::Lt(x, lowest), lowest, x);
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  const auto rounder = hn::Set(kTag, Real{1.5} * (int64_t{1} << kFractionBits) + kBias);
  const auto rounded = hn::MulAdd(x, hn::Set(kTag, std::numbers::log2e_v<Real>), rounder);
  const auto whole = hn::Sub(rounded, rounder);
  const auto rest = hn::NegMulAdd(whole, hn::Set(kTag, kLn2Low),
                                  hn::NegMulAdd(whole, hn::Set(kTag, kLn2High), x));

  auto series = hn::Set(kTag, kSeries<Real>.back());
#pragma GCC unroll 16
  for (int i = kSeries<Real>.size() - 2; i > 0; --i) {
    series = hn::MulAdd(series, rest, hn::Set(kTag, kSeries<Real>[i]));
  }
  excess = hn::MulAdd(series, hn::Mul(rest, rest), rest);
  const hn::RebindToUnsigned<hn::ScalableTag<Real>> bits;
  scale = hn::BitCast(kTag, hn::ShiftLeft<kFractionBits>(hn::BitCast(bits, rounded)));
}

template <typename Real>
HWY_INLINE VectorOf<Real> exp_of_minus_abs(VectorOf<Real> x) {
  VectorOf<Real> scale;
  VectorOf<Real> excess;
  split_exp<Real>(hn::Neg(hn::Abs(x)), scale, excess);
  return hn::MulAdd(scale, excess, scale);
}

// What is within a factor of 4 of overflow may be infinite.
template <typename Real>
HWY_INLINE VectorOf<Real> exp(VectorOf<Real> x) {
  const auto small = exp_of_minus_abs<Real>(x);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(kTagOf<Real>)), small,
                        hn::Div(hn::Set(kTagOf<Real>, 1), small));
}

template <typename Real>
HWY_INLINE VectorOf<Real> sigmoid(VectorOf<Real> x) {
  const auto one = hn::Set(kTagOf<Real>, 1);
  const auto small = exp_of_minus_abs<Real>(x);
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kTagOf<Real>)), small, one),
                 hn::Add(one, small));
}

template <typename Real>
HWY_INLINE VectorOf<Real> tanh(VectorOf<Real> x) {
  VectorOf<Real> scale;
  VectorOf<Real> excess;
  split_exp<Real>(hn::Mul(hn::Abs(x), hn::Set(kTagOf<Real>, -2)), scale, excess);
  const auto expm1 = hn::MulAdd(scale, excess, hn::Sub(scale, hn::Set(kTagOf<Real>, 1)));
  return hn::CopySign(hn::Div(expm1, hn::Add(expm1, hn::Set(kTagOf<Real>, 2))), x);
}

// Both take the function's value.
template <typename Real>
HWY_INLINE VectorOf<Real> sigmoid_slope(VectorOf<Real> value) {
  return hn::Mul(value, hn::Sub(hn::Set(kTagOf<Real>, 1), value));
}

template <typename Real>
HWY_INLINE VectorOf<Real> tanh_slope(VectorOf<Real> value) {
  return hn::NegMulAdd(value, value, hn::Set(kTagOf<Real>, 1));
}

}  // namespace keel::rnn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
