#include "attention/sm90/tiling.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "attention/compiler/tracer.h"
#include "attention/cuda/examples.h"
#include "attention/sm90/arguments.h"

namespace keel::attention::compiler_test {
namespace {

using sm90::Pass;

class FittedTiles : public testing::Test, public Tracer {
 protected:
  sm90::Variant fit(Value mask, Pass pass = Pass::kForward) {
    problem.program =
        compile(text(s, mask), signature_with(24, problem.inputs.block_mask.has_value()));
    return sm90::plan_variant(problem, pass);
  }

  Problem problem = plain_problem({4, 32, 32, 8192, 8192, 128, 128});
  Value d = abs(q - k);
  Value strided = equal(k % 4, 0) | equal(q, k);
};

TEST_F(FittedTiles, FollowThePeriodOfAMaskInBothPasses) {
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    EXPECT_EQ(fit(strided, pass).period, 4);
    EXPECT_EQ(fit(equal((q + k) % 2, 0), pass).period, 2);
    EXPECT_EQ(fit(equal(d % 3, 0) & (d < 1500), pass).period, 3);
  }
}

TEST_F(FittedTiles, IgnoreAPeriodThatSavesNothing) {
  EXPECT_EQ(fit(~equal(k % 8, 0)).period, 1);
  EXPECT_EQ(fit(equal(k % 2, 0) & (d < 16)).period, 1);
  EXPECT_EQ(fit(k % 1024 < 256).period, 1);
}

TEST_F(FittedTiles, IgnoreAPeriodThatTheCallCannotUse) {
  problem.shape.queries = 511;
  EXPECT_EQ(fit(strided).period, 1);
  problem.shape.queries = 512;
  problem.deterministic = true;
  EXPECT_EQ(fit(strided, Pass::kBackward).period, 1);
  problem.deterministic = false;
  problem.dropout.emplace();
  EXPECT_EQ(fit(strided).period, 1);
}

TEST_F(FittedTiles, SpanSeveralBlocksIfPeriodic) {
  problem.inputs.block_mask = {.states = {}, .query_block = 128, .key_block = 128};
  EXPECT_EQ(fit(strided).blocks, sm90::Blocks::kAnySize);
  EXPECT_EQ(fit(k <= q).blocks, sm90::Blocks::kWholeTiles);
}

TEST_F(FittedTiles, HaveHalfTheKeysUnderANarrowBand) {
  EXPECT_TRUE(fit(d <= 32).halves_keys);
  EXPECT_FALSE(fit(d <= 32, Pass::kBackward).halves_keys);
  EXPECT_FALSE(fit(d <= 256).halves_keys);
  EXPECT_FALSE(fit(k <= q).halves_keys);
}

TEST(InterleavedTiles, CoverEachIndexOnce) {
  for (unsigned period = 1; period <= 8; ++period) {
    const sm90::Tiles tiles{64, period};
    for (const unsigned length : {1U, 64 * period, 64 * period + 1, 1000U}) {
      std::multiset<int> covered;
      for (int tile = 0; tile < tiles.count(length); ++tile) {
        const int first = tiles.first_of(tile);
        ASSERT_EQ(tiles.number_of(first), tile);
        for (int i = first; i < first + tiles.reach() && std::cmp_less(i, length);
             i += static_cast<int>(period)) {
          covered.insert(i);
        }
      }
      EXPECT_EQ(covered.size(), length);
      EXPECT_EQ(std::set(covered.begin(), covered.end()).size(), length);
    }
  }
}

}  // namespace
}  // namespace keel::attention::compiler_test
