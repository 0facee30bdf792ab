#include "attention/sm80/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <utility>

#include "attention/cuda/examples.h"
#include "attention/cuda/limits.h"
#include "jit/cards.h"

namespace keel::attention::sm80 {
namespace {

constexpr std::array kJobs{Job::kOutput, Job::kQueryGradient, Job::kKeyGradient};

class AmperePlanning : public testing::Test {
 protected:
  Plan plan(Job job, const runtime::DeviceInfo& card = cards::kA100) const {
    const Pass pass = job == Job::kOutput ? Pass::kForward : Pass::kBackward;
    return plan_job(job, plan_variant(problem, pass), problem, card);
  }

  Problem problem = compiler_test::plain_problem({4, 32, 8, 8192, 8192, 128, 128});
};

TEST_F(AmperePlanning, HeadsOfEveryMultipleOf8FitAmpereAdaAndBlackwell) {
  for (const runtime::DeviceInfo& card : cards::kBesidesHopper) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      for (int dim = 8; dim <= 512; dim += 8) {
        problem.inputs.query.dtype = dtype;
        problem.shape.head_dim = problem.shape.value_dim = dim;
        EXPECT_EQ(why_not(problem, card), std::nullopt);
        EXPECT_GE(plan_variant(problem, Pass::kBackward).operands.qk_width, dim);
        for (const Job job : kJobs) {
          const Plan planned = plan(job, card);
          EXPECT_LE(planned.launch.shared_bytes, card.shared_bytes_per_block);
          EXPECT_EQ(kWidestTile % planned.tiling.held, 0);
          EXPECT_EQ(kWidestTile % planned.tiling.streamed, 0);
        }
      }
    }
  }
}

TEST_F(AmperePlanning, MoreSharedMemoryHoldsMoreKeys) {
  EXPECT_EQ(plan(Job::kKeyGradient, cards::kA100).tiling.held, 128);
  EXPECT_EQ(plan(Job::kKeyGradient, cards::kRtx4090).tiling.held, 64);
}

TEST_F(AmperePlanning, TwoForwardBlocksShareAMultiprocessorOfAnA100) {
  EXPECT_LT(2 * plan(Job::kOutput).launch.shared_bytes, cards::kA100.shared_bytes_per_block);
}

TEST_F(AmperePlanning, ThereIsABlockForEachTileOfHeldRows) {
  problem.shape = {1, 6, 2, 129, 300, 64, 64};
  EXPECT_EQ(plan(Job::kOutput).launch.blocks, 6 * 2);
  EXPECT_EQ(plan(Job::kKeyGradient).launch.blocks, 2 * 3);
  problem.shape.keys = 0;
  EXPECT_EQ(plan(Job::kKeyGradient).launch.blocks, 0);
}

TEST_F(AmperePlanning, ARoundHoldsWholeGroupsOfHeadsWhoseKeysFitInL2) {
  EXPECT_EQ(plan(Job::kOutput).work.schedule.slices_per_round, 3 * 4);
  problem.shape.keys = 1 << 20;
  EXPECT_EQ(plan(Job::kOutput).work.schedule.slices_per_round, 4);
  problem.shape.keys = 0;
  EXPECT_EQ(plan(Job::kOutput).work.schedule.slices_per_round, 4 * 32);
}

TEST_F(AmperePlanning, ADeterministicPassAddsNothingAtomically) {
  EXPECT_TRUE(sums_atomically(plan_variant(problem, Pass::kBackward)));
  problem.deterministic = true;
  EXPECT_FALSE(sums_atomically(plan_variant(problem, Pass::kBackward)));
}

TEST_F(AmperePlanning, Float32IsPaddedToAWidthOfUpTo512) {
  problem.inputs.query.dtype = DType::kFloat32;
  problem.shape.head_dim = 1;
  for (const auto& [dim, width] :
       {std::pair{1, 32}, {65, 96}, {129, 192}, {256, 256}, {257, 384}, {512, 512}}) {
    problem.shape.value_dim = dim;
    EXPECT_EQ(why_not(problem, cards::kH100), std::nullopt);
    EXPECT_EQ(plan_variant(problem, Pass::kBackward).operands.value_width, width);
  }
  problem.shape.value_dim = 513;
  EXPECT_THAT(why_not(problem, cards::kH100),
              testing::Optional(testing::HasSubstr("from 1 to 512, got 513")));
}

}  // namespace

}  // namespace keel::attention::sm80
