// The kernels that every GPU shares, and their FP8 conversions run on the host. None needs a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "device/host_cuda.h"
// The kernels' headers come after their stand-in for CUDA.
#include "base/cpu/float8.h"
#include "device/float8.cuh"
#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "sparse/cuda/backend.h"
#include "sparse/cuda/operands.h"
#include "sparse/cuda/source.h"

namespace keel::sparse::cuda {
namespace {

using device::Float8E4M3;
using device::Float8E5M2;

float from_float16(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto mantissa = static_cast<float>(bits & 1023);
  float magnitude =
      exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(1024 + mantissa, exponent - 25);
  if (exponent == 31) magnitude = mantissa == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

bool is_same_value(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}

// Bits can only leak between neighbouring bytes, so each code meets each other on both sides.
template <class Format>
void expect_exact_widening(const Float8Format& format) {
  for (uint32_t pair = 0; pair < 1 << 16; ++pair) {
    const uint32_t codes = pair * 0x10001;
    const auto [low, high] = Format::widen(codes);
    const std::array halves{low, low >> 16, high, high >> 16};
    for (size_t i = 0; i < halves.size(); ++i) {
      ASSERT_TRUE(is_same_value(from_float16(halves.at(i)) * Format::kWideUnit,
                                format.values.at(codes >> 8 * i & 255)))
          << std::hex << codes << ", byte " << i;
    }
  }
}

TEST(SparseFloat8, WideningIsExactForEveryCodeBesideEveryOther) {
  expect_exact_widening<Float8E4M3>(kE4M3);
  expect_exact_widening<Float8E5M2>(kE5M2);
}

uint32_t nearest_code(float value, const Float8Format& format) {
  if (std::isnan(value)) return kFloat8NaN;
  const float magnitude = std::min(std::abs(value), format.largest);
  const auto above = static_cast<uint32_t>(
      std::partition_point(format.values.begin(), format.values.begin() + 128,
                           [&](float candidate) { return candidate < magnitude; }) -
      format.values.begin());
  const uint32_t below = std::max(above, 1U) - 1;
  const float middle = (format.values.at(below) + format.values.at(above)) / 2;
  const bool goes_up = magnitude > middle || (magnitude == middle && above % 2 == 0);
  return (goes_up ? above : below) | (std::signbit(value) ? 0x80 : 0);
}

// The lower half of a float32 can only break a tie, so these are all the cases.
template <class Format>
void expect_nearest_rounding(const Float8Format& format) {
  for (uint32_t upper = 0; upper < 1 << 16; ++upper) {
    for (const uint32_t lower : {0, 1, 0x8000, 0xffff}) {
      const auto value = std::bit_cast<float>(upper << 16 | lower);
      ASSERT_EQ(Format::pack(value, -value),
                nearest_code(value, format) | nearest_code(-value, format) << 8)
          << std::hexfloat << value;
    }
  }
}

TEST(SparseFloat8, RoundingTakesTheNearestEvenCodeAndSaturates) {
  expect_nearest_rounding<Float8E4M3>(kE4M3);
  expect_nearest_rounding<Float8E5M2>(kE5M2);
}

TEST(SparseSharedKernels, RefusalsGiveTheRequirementAndTheValue) {
  using testing::HasSubstr;
  using testing::Optional;
  for (const auto& card : cards::kBesidesHopper) EXPECT_EQ(why_not(8192, 8192, card), std::nullopt);
  EXPECT_THAT(why_not(1, 1, cards::kT4), Optional(HasSubstr("the T4 has 7.5")));
  EXPECT_THAT(why_not(1, (1 << 30) + 1, cards::kH100), Optional(HasSubstr("got 1 and 1073741825")));
}

TEST(SparseSharedKernels, QuantisingCompilesWithoutSpills) {
  const auto check = [](const QuantizeVariant& variant, const runtime::DeviceInfo& card) {
    jit::expect_no_spills(quantize_source(variant, card));
  };
  const std::array variants{
      QuantizeVariant{DType::kBFloat16, DType::kFloat8E4M3, true},
      QuantizeVariant{DType::kFloat32, DType::kFloat8E5M2, false},
      QuantizeVariant{DType::kBFloat16, DType::kFloat8E4M3, true, RowForm::kGated},
      QuantizeVariant{DType::kBFloat16, DType::kFloat8E4M3, true, RowForm::kKept}};
  jit::spread_over_cards(variants, check);
  for (const QuantizeVariant& variant : variants) check(variant, cards::kH100);
}

TEST(SparseSharedKernels, PackingCompilesWithoutSpills) {
  const auto check = [](Packing job, const runtime::DeviceInfo& card) {
    jit::expect_no_spills(packing_source(job, card));
  };
  const std::array jobs{Packing::kCompress, Packing::kDecompress, Packing::kCheckWidth,
                        Packing::kCopy};
  jit::spread_over_cards(jobs, check);
  for (const Packing job : jobs) check(job, cards::kH100);
  jit::expect_no_spills(pattern_source(2, cards::kH100));
}

TEST(SparseSharedKernels, RoutingCompilesWithoutSpills) {
  jit::expect_no_spills(groups_source({}, cards::kH100));
  jit::expect_no_spills(route_source({}, cards::kH100));
  jit::expect_no_spills(mix_source({DType::kBFloat16, DType::kFloat32}, cards::kH100));
}

TEST(SparseGroups, NoWayToShareOutTheTokensNeedsMoreTilesThanTheMost) {
  for (int64_t tokens = 1; tokens < 30; ++tokens) {
    int64_t most = 0;
    for (int64_t first = 0; first <= tokens; ++first) {
      for (int64_t second = 0; first + second <= tokens; ++second) {
        const int64_t third = tokens - first - second;
        most = std::max(most, (first + 7) / 8 + (second + 7) / 8 + (third + 7) / 8);
      }
    }
    EXPECT_EQ((Shape{.tokens = tokens, .groups = 3}).most_tiles(8), most);
  }
}

}  // namespace
}  // namespace keel::sparse::cuda
