// Float8 keys and values, widened in registers.
#pragma once

#include "attention/cuda/sequence_arguments.h"
#include "device/float8.cuh"
#include "device/types.cuh"

namespace keel::attention::cuda {

using namespace device;

KEEL_DEVICE float scale_at(const Scales& scales, int sequence, int key_head) {
  if (scales.data == nullptr) return 1;
  return __ldg(scales.data + sequence * scales.strides[0] + key_head * scales.strides[1]);
}

// What `to_halves` divides by.
template <class Format>
inline constexpr float kHalfUnit = kLevel >= 89 ? 1 : Format::kWideUnit;

// Exact.
template <class Format>
KEEL_DEVICE WidePairs to_halves(u32 codes) {
  if constexpr (kLevel >= 89 && kSame<Format, Float8E4M3>) {
    WidePairs pairs;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.low) : "h"(u16(codes)));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.high) : "h"(u16(codes >> 16)));
    return pairs;
  } else {
    return Format::widen(codes);
  }
}

template <class Format>
KEEL_DEVICE float4 dequantize(u32 codes, float scale) {
  const auto [low, high] = to_halves<Format>(codes);
  const auto value = [&](u32 bits) {
    return float(Float16{u16(bits)}) * (kHalfUnit<Format> * scale);
  };
  return {value(low), value(low >> 16), value(high), value(high >> 16)};
}

// Sixteen codes become two chunks of a 16-bit tile.
template <class Operands>
KEEL_DEVICE void dequantize_into(const auto& tile, int row, int column, uint4 codes, float scale) {
  using Element = typename Operands::Element;
  const auto store = [&](int first, u32 early_codes, u32 late_codes) {
    const float4 early = dequantize<typename Operands::CacheElement>(early_codes, scale);
    const float4 late = dequantize<typename Operands::CacheElement>(late_codes, scale);
    *static_cast<uint4*>(__cvta_shared_to_generic(tile.address(row, first))) = {
        Element::pack(early.x, early.y), Element::pack(early.z, early.w),
        Element::pack(late.x, late.y), Element::pack(late.z, late.w)};
  };
  store(column, codes.x, codes.y);
  store(column + 8, codes.z, codes.w);
}

}  // namespace keel::attention::cuda
