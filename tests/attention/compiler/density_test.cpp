#include "attention/compiler/density.h"

#include <gtest/gtest.h>

#include <utility>

#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

class Density : public testing::Test, public Tracer {
 protected:
  using PeriodAndDensity = std::pair<int, std::optional<double>>;

  PeriodAndDensity in_periodic_tiles(Value mask) const {
    const Program program = compiled(mask);
    const int period = program.periodic.period;
    return {period, estimate_density(program, {128, 128, period})};
  }
};

TEST_F(Density, OfAPeriodicMaskFallsOnlyInPeriodicTiles) {
  EXPECT_EQ(estimate_density(compiled(equal(k % 4, 0)), {128, 128}), 1);
  EXPECT_EQ(in_periodic_tiles(equal(k % 4, 0)), PeriodAndDensity(4, 0.25));
  EXPECT_EQ(in_periodic_tiles(equal((q + k) % 2, 0)), PeriodAndDensity(2, 0.5));
  EXPECT_EQ(in_periodic_tiles(equal(abs(q - k) % 3, 0)), PeriodAndDensity(3, 1.0 / 3));
  EXPECT_EQ(in_periodic_tiles(equal(k % 2, 0) & equal(q % 3, 1)), PeriodAndDensity(6, 1.0 / 6));
}

TEST_F(Density, OfALongerPeriodFallsByTheLongestStride) {
  EXPECT_EQ(in_periodic_tiles(equal(k % 64, 0)), PeriodAndDensity(8, 0.125));
  EXPECT_EQ(in_periodic_tiles(equal(k % 16, 5)), PeriodAndDensity(8, 0.125));
}

TEST_F(Density, FollowsTheWidthOfTheTiles) {
  const Program window = compiled(abs(q - k) <= 32);
  EXPECT_EQ(window.periodic.period, 1);
  EXPECT_EQ(estimate_density(window, {128, 128}), 384.0 / 4096);
  EXPECT_EQ(estimate_density(window, {128, 64}), 256.0 / 4096);
}

TEST_F(Density, IsUnknownForAMaskThatReadsATensor) {
  EXPECT_EQ(estimate_density(compiled(load(kBools, k)), {128, 128}), std::nullopt);
}

}  // namespace
}  // namespace keel::attention::compiler_test
