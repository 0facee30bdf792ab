// Vectors of floats in the instruction set being compiled, loaded and stored in three dtypes.
#if defined(KEEL_BASE_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_BASE_FLOATS_INL_H
#undef KEEL_BASE_FLOATS_INL_H
#else
#define KEEL_BASE_FLOATS_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "base/cpu/half.h"
#include "base/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace keel::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::ScalableTag<int32_t>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

inline constexpr FloatTag kFloats;
inline constexpr IntTag kInts;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
static_assert(kMaxLanes % kLanes == 0);

// For code that also runs in float64.
template <typename T>
using VectorOf = hn::Vec<hn::ScalableTag<T>>;
template <typename T>
inline constexpr hn::ScalableTag<T> kTagOf;
template <typename T>
inline constexpr int kLanesOf = static_cast<int>(hn::MaxLanes(kTagOf<T>));

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* source) { return hn::LoadU(kFloats, source); }
HWY_INLINE void store(Floats values, float* target) { hn::StoreU(values, kFloats, target); }

HWY_INLINE VectorOf<double> load(const double* source) { return hn::LoadU(kTagOf<double>, source); }
HWY_INLINE void store(VectorOf<double> values, double* target) {
  hn::StoreU(values, kTagOf<double>, target);
}

template <typename Vector>
HWY_INLINE auto sum_of_lanes(Vector values) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<Vector>(), values));
}

// A float for each byte.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const uint8_t* source) {
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Tag>(), source);
  return hn::ConvertTo(tag, hn::PromoteTo(hn::Rebind<int32_t, Tag>(), bytes));
}

// Highway's emulation of float16 does not keep infinities and NaNs in every version, so without
// the processor's help it is converted a lane at a time.
inline constexpr bool kHasFloat16Vectors =
    (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64;

using BitsTag = hn::RebindToUnsigned<FloatTag>;
using HalfBitsTag = hn::Rebind<uint16_t, FloatTag>;
using Float16Tag = hn::Rebind<hwy::float16_t, FloatTag>;

HWY_INLINE Floats load(const BFloat16* source) {
  const auto bits = hn::PromoteTo(BitsTag(), hn::LoadU(HalfBitsTag(), &source->bits));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
}

HWY_INLINE Floats load(const Float16* source) {
  if constexpr (kHasFloat16Vectors) {
    const auto bits = hn::LoadU(HalfBitsTag(), &source->bits);
    return hn::PromoteTo(kFloats, hn::BitCast(Float16Tag(), bits));
  } else {
    std::array<float, kLanes> lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<float>(source[lane]);
    return load(lanes.data());
  }
}

// Highway's own demotion truncates in some versions.
HWY_INLINE void store(Floats values, BFloat16* target) {
  const BitsTag tag;
  const Floats quiet = hn::BitCast(kFloats, hn::Set(tag, 0x7FC00000));
  const auto bits = hn::BitCast(tag, hn::IfThenElse(hn::IsNaN(values), quiet, values));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(tag, 0x7FFF)));
  hn::StoreU(hn::DemoteTo(HalfBitsTag(), hn::BitCast(kInts, rounded)), HalfBitsTag(),
             &target->bits);
}

HWY_INLINE void store(Floats values, Float16* target) {
  if constexpr (kHasFloat16Vectors) {
    const auto bits = hn::BitCast(HalfBitsTag(), hn::DemoteTo(Float16Tag(), values));
    hn::StoreU(bits, HalfBitsTag(), &target->bits);
  } else {
    std::array<float, kLanes> lanes;
    store(values, lanes.data());
    for (int lane = 0; lane < kLanes; ++lane) target[lane] = Float16(lanes[lane]);
  }
}

}  // namespace keel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
