// The 16-bit floats, one at a time. Narrowing rounds to the nearest, and halves to even.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "keel/tensor.h"

namespace keel {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    bits = (std::signbit(value) ? 0x8000 : 0) | narrow_magnitude(std::fabs(value));
  }

  explicit operator float() const {
    const float magnitude = widen_magnitude(bits & 0x7FFF);
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

 private:
  static constexpr uint32_t kInfinity = 0x7C00;
  static constexpr uint32_t kLeastNormal = 0x0400;
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;

  static uint32_t narrow_magnitude(float value) {
    if (std::isnan(value)) return 0x7E00;
    if (value >= 65520.0F) return kInfinity;
    if (value < 0x1p-14F) return static_cast<uint32_t>(std::nearbyint(value * 0x1p24F));
    const uint32_t wide = std::bit_cast<uint32_t>(value) - kBiasDifference;
    return (wide + 0xFFF + (wide >> 13 & 1)) >> 13;
  }

  static float widen_magnitude(uint32_t magnitude) {
    if (magnitude < kLeastNormal) return static_cast<float>(magnitude) * 0x1p-24F;
    if (magnitude >= kInfinity) return std::bit_cast<float>(magnitude << 13 | 0x7F800000);
    return std::bit_cast<float>((magnitude << 13) + kBiasDifference);
  }
};

// Calls `function` with a zero of the type that stores `dtype`: float32, bfloat16 or float16.
template <typename Function>
[[gnu::always_inline]] inline auto with_float_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(float{});
}

}  // namespace keel
