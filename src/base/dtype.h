// Sizes, names and sets of dtypes.
#pragma once

#include <array>
#include <string_view>

#include "keel/tensor.h"

namespace keel {

// What every family computes in, on every device.
inline constexpr std::array kWideFloats{DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr std::array kWideFloatsAndDouble{DType::kFloat32, DType::kFloat64, DType::kBFloat16,
                                                 DType::kFloat16};

constexpr int size_of(DType dtype) {
  constexpr std::array kSizes{1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1};
  return kSizes.at(static_cast<size_t>(dtype));
}

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

// As torch spells it.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"bool",    "uint8",   "int8",          "int16",
                              "int32",   "int64",   "float16",       "bfloat16",
                              "float32", "float64", "float8_e4m3fn", "float8_e5m2"};
  return kNames.at(static_cast<size_t>(dtype));
}

}  // namespace keel
