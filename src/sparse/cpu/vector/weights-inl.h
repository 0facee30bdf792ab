// Reads a packed weight's values and positions.
#if defined(KEEL_SPARSE_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_SPARSE_WEIGHTS_INL_H
#undef KEEL_SPARSE_WEIGHTS_INL_H
#else
#define KEEL_SPARSE_WEIGHTS_INL_H
#endif

#include <array>
#include <cstring>
#include <limits>

#include "base/cpu/floats-inl.h"
#include "sparse/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace keel::sparse::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

// A 32-bit word of `meta` has the positions of this many values, two bits for each.
inline constexpr int kWordValues = 16;
inline constexpr int kSlabWords = kSlabRowBytes / 4;
static_assert(kWordValues % kLanes == 0);

using Bits = hn::Vec<BitsTag>;

// A vector of `rule(first)`, `rule(first + 1)` and so on.
template <uint32_t (*kRule)(int)>
HWY_INLINE Bits tabulate(int first) {
  static constexpr std::array<uint32_t, kWordValues> kTable = [] {
    std::array<uint32_t, kWordValues> table{};
    for (int value = 0; value < kWordValues; ++value) table[value] = kRule(value);
    return table;
  }();
  return hn::LoadU(BitsTag(), &kTable[first]);
}

// Copies the words of one row in one slab. A zero nibble becomes positions 0 and 1.
HWY_INLINE void read_positions(const uint8_t* meta, uint32_t* words) {
  const hn::CappedTag<uint32_t, kSlabWords> tag;
  std::array<uint32_t, kSlabWords> stored;
  std::memcpy(stored.data(), meta, kSlabRowBytes);
  for (size_t i = 0; i < kSlabWords; i += hn::MaxLanes(tag)) {
    const auto nibbles = hn::LoadU(tag, &stored[i]);
    const auto pairs = hn::Or(nibbles, hn::ShiftRight<1>(nibbles));
    const auto any = hn::Or(pairs, hn::ShiftLeft<2>(pairs));  // In each nibble's third bit.
    hn::StoreU(hn::Or(nibbles, hn::AndNot(any, hn::Set(tag, 0x44444444))), tag, words + i);
  }
}

// Moved into a float16, whose exponent has a bit more, an e4m3 comes out this many times too small,
// and its NaN as a number. The products make up for both once a row, with `row_factor`.
inline constexpr float kE4M3Shortfall = 256;

template <DType kDType>
HWY_INLINE Floats load_weights(const uint8_t* codes) {
  if constexpr (kHasFloat16Vectors) {
    const hn::Rebind<int8_t, FloatTag> bytes;
    const hn::Rebind<int16_t, FloatTag> halves;
    const auto wide =
        hn::PromoteTo(halves, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(codes)));
    const auto bits = kDType == DType::kFloat8E4M3
                          ? hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(wide))
                          : hn::ShiftLeft<8>(wide);
    return hn::PromoteTo(kFloats, hn::BitCast(Float16Tag(), bits));
  } else {
    std::array<float, kLanes> lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = float8_format(kDType).values[codes[i]];
    return hn::Mul(load(lanes.data()),
                   splat(kDType == DType::kFloat8E4M3 ? 1 / kE4M3Shortfall : 1));
  }
}

template <typename Tag>
HWY_INLINE bool has_nan(Tag tag, const uint8_t* codes, int64_t count) {
  auto largest = hn::Zero(tag);
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += hn::MaxLanes(tag)) {
    largest = hn::Max(largest, hn::And(hn::LoadU(tag, codes + i), hn::Set(tag, 0x7F)));
  }
  return !hn::AllFalse(tag, hn::Eq(largest, hn::Set(tag, kFloat8NaN)));
}

// What a sum over these codes, as `load_weights` reads them, must be multiplied by.
template <DType kDType>
HWY_INLINE float row_factor(const uint8_t* codes, int64_t count) {
  if constexpr (kDType == DType::kFloat8E5M2) return 1;
  const hn::ScalableTag<uint8_t> wide;
  const hn::CappedTag<uint8_t, kWordValues> narrow;
  const int64_t whole = count / hn::MaxLanes(wide) * hn::MaxLanes(wide);
  const bool is_nan = has_nan(wide, codes, whole) || has_nan(narrow, codes + whole, count - whole);
  return is_nan ? std::numeric_limits<float>::quiet_NaN() : kE4M3Shortfall;
}

}  // namespace keel::sparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
