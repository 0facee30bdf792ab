// Plans for an H100, and ptxas's report on each kernel. Neither needs a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "jit/cards.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "sparse/sm90/plan.h"
#include "sparse/sm90/source.h"

namespace keel::sparse::sm90 {
namespace {

using cards::kH100;

TEST(SparsePlanning, FewTokensSplitTheColumnsToFillTheDevice) {
  const Plan plan = plan_linear({1, 4096, 14336}, false, kH100);
  EXPECT_EQ(plan.tiling.tokens, 16);
  EXPECT_GT(plan.tiling.splits, 1);
  EXPECT_GE(plan.grid, 128);
}

TEST(SparsePlanning, AFewHundredTokensFillOneWaveWithLittlePadding) {
  for (const Shape& shape : {Shape{300, 5120, 5120}, {300, 9216, 2304}, {300, 3584, 18944}}) {
    const Plan plan = plan_linear(shape, true, kH100);
    EXPECT_LE(plan.token_tiles * plan.tiling.tokens, 336);
    EXPECT_THAT(plan.token_tiles * plan.feature_tiles * plan.tiling.splits,
                testing::AllOf(testing::Gt(100), testing::Le(132)));
  }
}

TEST(SparsePlanning, LargeBatchesGetPersistentBlocksOfTheWidestTiles) {
  const Plan plan = plan_linear({8192, 4096, 4096}, false, kH100);
  EXPECT_EQ(plan.tiling.tokens, 256);
  EXPECT_EQ(plan.grid, 132);
}

TEST(SparsePlanning, AnAlmostEmptyLastWaveIsLeftToAnotherLaunchUnlessGrouped) {
  const Plan plan = plan_linear({1024, 28672, 4096}, true, kH100);
  EXPECT_LT(plan.feature_tiles * plan.tiling.features(), 28672);
  EXPECT_GT(plan.feature_tiles * plan.tiling.features(), 28000);
  const Plan grouped = plan_linear({1024, 28672, 4096, 2}, true, kH100);
  EXPECT_GE(grouped.feature_tiles * grouped.tiling.features(), 28672);
}

TEST(SparsePlanning, EveryPlanCoversItsTokensAndSomeFeaturesInWholeClusters) {
  for (const int64_t tokens : {1, 17, 129, 1000, 1 << 20}) {
    for (const int64_t features : {1, 65, 4097, 200000}) {
      for (const int64_t columns : {0, 1, 129, 50000}) {
        const Plan plan = plan_linear({tokens, features, columns}, true, kH100);
        const Tiling& tiling = plan.tiling;
        EXPECT_TRUE(can_be_accurate(tiling));
        EXPECT_GE(plan.token_tiles * tiling.tokens, tokens);
        EXPECT_GT(plan.feature_tiles, 0);
        EXPECT_LT((plan.feature_tiles - 1) * tiling.features(), features);
        if (tiling.splits > 1) {
          EXPECT_EQ(plan.grid, plan.token_tiles * plan.feature_tiles * tiling.splits);
        }
      }
    }
  }
}

TEST(SparseHopperKernels, SampledTilingsFitAndCompileWithoutSpills) {
  for (const Tiling& tiling : tilings()) {
    EXPECT_LE(tiling.shared_bytes(), kH100.shared_bytes_per_block);
  }
  for (const Tiling& tiling : jit::sample(tilings())) {
    jit::expect_no_spills(linear_source(
        {.tiling = tiling, .accurate = can_be_accurate(tiling), .tma_store = tiling.splits == 1},
        kH100));
  }
}

}  // namespace
}  // namespace keel::sparse::sm90
