#include "device/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace keel::device {
namespace {

float sum_of(const std::vector<float>& terms) {
  ExactSum sum{};
  for (const float term : terms) {
    const auto [digit, low, high] = ExactSum::share_of(std::bit_cast<unsigned>(term));
    sum.digits[digit] += low;
    sum.digits[digit + 1] += high;
  }
  return static_cast<float>(sum);
}

TEST(ExactSums, HoldAFloatOfEveryExponent) {
  for (unsigned exponent = 0; exponent < 255; ++exponent) {
    for (const unsigned rest : {0U, 1U, 0x7fffffU, 0x80000001U, 0x807fffffU}) {
      const auto term = std::bit_cast<float>(exponent << 23 | rest);
      EXPECT_EQ(sum_of({term}), term);
    }
  }
}

TEST(ExactSums, KeepWhatLargeTermsCancelDownTo) {
  EXPECT_EQ(sum_of({3e38F, 3e38F, 1e-40F, -3e38F, -3e38F}), 1e-40F);
  EXPECT_EQ(sum_of({1, -std::nextafter(1.F, 0.F)}), 0x1p-24F);
}

TEST(ExactSums, AreTheRoundedSumInAnyOrder) {
  std::mt19937 random(1);  // NOLINT(*-msc51-cpp): the tests are meant to repeat.
  std::normal_distribution<float> normal;
  std::vector<float> terms(10'000);
  long double wanted = 0;
  for (float& term : terms) {
    term = normal(random) * std::exp(4 * normal(random));
    wanted += term;
  }
  for (int order = 0; order < 4; ++order) {
    std::ranges::shuffle(terms, random);
    EXPECT_EQ(sum_of(terms), static_cast<float>(wanted));
  }
}

TEST(ExactSums, YieldToAnInfinity) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(static_cast<float>(ExactSum{.digits = {5}, .non_finite = -kInfinity}), -kInfinity);
}

}  // namespace
}  // namespace keel::device
