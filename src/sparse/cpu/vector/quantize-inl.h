// From a row of the caller's wide floats to FP8.
#if defined(KEEL_SPARSE_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_SPARSE_QUANTIZE_INL_H
#undef KEEL_SPARSE_QUANTIZE_INL_H
#else
#define KEEL_SPARSE_QUANTIZE_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "base/cpu/rows-inl.h"
#include "sparse/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace keel::sparse::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

// Rounds to the nearest, and halves to even. Saturates.
template <const Float8Format& kFormat>
HWY_INLINE void store_codes(Floats values, uint8_t* codes) {
  constexpr int kDropped = 23 - kFormat.mantissa_bits;
  constexpr int kBiasDifference = (127 - kFormat.bias) << 23;
  constexpr float kLeastNormal = kFormat.values[1 << kFormat.mantissa_bits];
  // Adding this rounds to a multiple of the least denormal, and leaves the count in the low bits.
  constexpr float kAligner = kFormat.values[1] * 0x1p23F;

  const Floats magnitude = hn::Min(hn::Abs(values), splat(kFormat.largest));
  const Ints bits = hn::BitCast(kInts, magnitude);
  const Ints odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(kInts, 1));
  const Ints bump = hn::Set(kInts, (1 << (kDropped - 1)) - 1 - kBiasDifference);
  const Ints normal = hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, bump), odd));
  const Ints denormal = hn::Sub(hn::BitCast(kInts, hn::Add(magnitude, splat(kAligner))),
                                hn::BitCast(kInts, splat(kAligner)));
  const auto is_denormal = hn::RebindMask(kInts, hn::Lt(magnitude, splat(kLeastNormal)));
  const Ints sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kInts, values)), hn::Set(kInts, 0x80));
  const Ints code =
      hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(values)), hn::Set(kInts, kFloat8NaN),
                     hn::Or(sign, hn::IfThenElse(is_denormal, denormal, normal)));
  const hn::Rebind<uint8_t, FloatTag> bytes;
  hn::StoreU(hn::DemoteTo(bytes, code), bytes, codes);
}

// Up to kLanes elements from `first` on, then zeros.
template <typename T>
HWY_NOINLINE Floats load_one_by_one(const TensorRows& row, int64_t first) {
  std::array<float, kLanes> lanes{};
  const T* data = static_cast<const T*>(row.data);
  for (int64_t i = first; i < std::min(first + kLanes, row.columns); ++i) {
    lanes[i - first] = static_cast<float>(data[i * row.column_stride]);
  }
  return load(lanes.data());
}

template <typename T, const Float8Format& kFormat>
float quantize_row_of(const TensorRows row, uint8_t* codes) {
  const T* data = static_cast<const T*>(row.data);
  const int64_t vectorised = vector_columns(row);

  // As integers, magnitudes keep their order, and NaN is the largest.
  Ints largest = hn::Zero(kInts);
  for (int64_t i = 0; i < row.columns; i += kLanes) {
    const Floats values = i < vectorised ? load(data + i) : load_one_by_one<T>(row, i);
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(values)));
  }
  const auto peak = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, largest)));
  // std::max keeps a NaN in its first argument.
  const float scale = std::max(peak / kFormat.largest, std::numeric_limits<float>::min());

  const Floats factor = splat(1 / scale);
  for (int64_t i = 0; i < vectorised; i += kLanes) {
    store_codes<kFormat>(hn::Mul(load(data + i), factor), codes + i);
  }
  for (int64_t i = vectorised; i < row.columns; i += kLanes) {
    std::array<uint8_t, kLanes> lanes;
    store_codes<kFormat>(hn::Mul(load_one_by_one<T>(row, i), factor), lanes.data());
    std::copy_n(lanes.data(), std::min<int64_t>(kLanes, row.columns - i), codes + i);
  }
  return scale;
}

inline float quantize_row(const TensorRows& row, DType format, uint8_t* codes) {
  return with_float_type(row.dtype, [&]<typename T>(T) {
    return format == DType::kFloat8E4M3 ? quantize_row_of<T, kE4M3>(row, codes)
                                        : quantize_row_of<T, kE5M2>(row, codes);
  });
}

}  // namespace keel::sparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
