// The two FP8 formats.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "keel/tensor.h"

namespace keel {

inline constexpr uint8_t kFloat8NaN = 0x7F;  // In both formats.

struct Float8Format {
  int mantissa_bits;
  int bias;
  float largest;
  std::array<float, 256> values;  // By code.
};

constexpr Float8Format make_format(int mantissa_bits, int bias, int largest_code,
                                   bool has_infinity) {
  Float8Format format{mantissa_bits, bias, 0, {}};
  float step = 1.0F / static_cast<float>(1 << (bias + mantissa_bits - 1));
  float value = 0;
  for (int code = 0; code < 128; ++code) {
    if (code == largest_code) format.largest = value;
    if (code > largest_code) {
      value = has_infinity && code == largest_code + 1 ? std::numeric_limits<float>::infinity()
                                                       : std::numeric_limits<float>::quiet_NaN();
    }
    format.values[code] = value;
    format.values[code + 128] = -value;
    if (code >> mantissa_bits > 1 && code % (1 << mantissa_bits) == 0) step *= 2;
    if (code < largest_code) value += step;
  }
  return format;
}

inline constexpr Float8Format kE4M3 = make_format(3, 7, 0x7E, /*has_infinity=*/false);
inline constexpr Float8Format kE5M2 = make_format(2, 15, 0x7B, /*has_infinity=*/true);
static_assert(kE4M3.largest == 448 && kE5M2.largest == 57344);

constexpr const Float8Format& float8_format(DType dtype) {
  return dtype == DType::kFloat8E4M3 ? kE4M3 : kE5M2;
}

// To nearest, halves to even, and saturated.
inline uint8_t round_to_float8(const Float8Format& format, float value) {
  if (std::isnan(value)) return kFloat8NaN;
  const float magnitude = std::min(std::fabs(value), format.largest);
  const int exponent = std::max(std::ilogb(magnitude), 1 - format.bias);
  const auto steps = std::lrint(std::ldexp(magnitude, format.mantissa_bits - exponent));
  return (std::signbit(value) ? 0x80 : 0) |
         (((exponent + format.bias - 1) << format.mantissa_bits) + steps);
}

}  // namespace keel
