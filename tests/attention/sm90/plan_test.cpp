#include "attention/sm90/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "attention/compiler/tracer.h"
#include "attention/cuda/examples.h"
#include "attention/cuda/limits.h"
#include "jit/cards.h"

namespace keel::attention::sm90 {
namespace {

using testing::HasSubstr;
using testing::Optional;

class Planning : public testing::Test {
 protected:
  Variant variant() const { return plan_forward(problem, device).variant; }

  Problem problem = compiler_test::plain_problem({4, 32, 32, 8192, 8192, 128, 128});
  const runtime::DeviceInfo& device = cards::kH100;
};

TEST_F(Planning, LargeProblemsShareOneBlockForEachMultiprocessor) {
  const Plan plan = plan_forward(problem, device);
  EXPECT_EQ(plan.grid, 132);
  EXPECT_EQ(plan.schedule.slices, 128);
  EXPECT_EQ(plan.schedule.tiles, 64);
  EXPECT_TRUE(plan.needs_counter());
}

TEST_F(Planning, SmallProblemsGetABlockForEachItem) {
  problem.shape = {1, 6, 2, 129, 300, 64, 64};
  EXPECT_EQ(plan_forward(problem, device).grid, 6 * 2);
  EXPECT_EQ(plan_backward(problem, device).grid, 2 * 3);
  EXPECT_FALSE(plan_forward(problem, device).needs_counter());
}

TEST_F(Planning, ARoundHoldsWholeGroupsOfHeadsWhoseKeysFitInL2) {
  EXPECT_EQ(plan_forward(problem, device).schedule.slices_per_round, 4);
  problem.shape = {4, 30, 10, 8192, 8192, 128, 128};
  EXPECT_EQ(plan_forward(problem, device).schedule.slices_per_round, 4 * 3);
  problem.shape.keys = 1 << 20;
  EXPECT_EQ(plan_forward(problem, device).schedule.slices_per_round, 3);
  problem.shape.keys = 0;
  EXPECT_EQ(plan_forward(problem, device).schedule.slices_per_round, 4 * 30);
}

TEST_F(Planning, LengthsDoNotChangeTheKernel) {
  const Variant before = variant();
  problem.shape = {1, 3, 1, 1, 77, 128, 128};
  EXPECT_EQ(variant(), before);
}

TEST_F(Planning, TheLargerHeadDimensionPicksTheKernel) {
  problem.shape.head_dim = 8;
  problem.shape.value_dim = 64;
  EXPECT_EQ(variant().head_dim, 64);
  problem.shape.value_dim = 72;
  EXPECT_EQ(variant().head_dim, 128);
}

TEST_F(Planning, OnlyAnUnmodifiedScoreWithAPositiveScaleIsKept) {
  EXPECT_TRUE(variant().keeps_score);
  for (const float scale : {0.0F, -1.0F}) {
    problem.inputs.scale = scale;
    EXPECT_FALSE(variant().keeps_score);
  }
  const compiler_test::Tracer t;
  problem.inputs.scale = 1;
  problem.program = compile(t.text(t.s * 2, t.always), {});
  EXPECT_FALSE(variant().keeps_score);
}

TEST_F(Planning, BlocksThatCutTilesAreLookedUpForEachPair) {
  problem.inputs.block_mask = BlockMask{{}, 128, 256};
  EXPECT_EQ(variant().blocks, Blocks::kWholeTiles);
  problem.inputs.block_mask = BlockMask{{}, 128, 64};
  EXPECT_EQ(variant().blocks, Blocks::kAnySize);
}

TEST_F(Planning, OnlyDeterministicCaptureGradientsAreSummedExactly) {
  const auto sums_exactly = [&] { return plan_backward(problem, device).variant.sums_exactly; };
  problem.deterministic = true;
  EXPECT_FALSE(sums_exactly());
  problem.program =
      compile("load float 0\nconst bool 1\nreturn 0 1", {.captures = {{DType::kFloat32, 0, true}}});
  EXPECT_TRUE(sums_exactly());
  problem.deterministic = false;
  EXPECT_FALSE(sums_exactly());
}

TEST_F(Planning, RefusalsGiveTheRequirementAndTheValue) {
  EXPECT_EQ(why_not(problem, device), std::nullopt);
  EXPECT_THAT(why_not(problem, cards::kT4), Optional(HasSubstr("the T4 has 7.5")));

  Problem wrong = problem;
  wrong.inputs.query.dtype = DType::kFloat64;
  EXPECT_THAT(why_not(wrong, device), Optional(HasSubstr("bfloat16 or float16, got float64")));
  for (const int dim : {0, 20, 264}) {
    wrong = problem;
    wrong.shape.value_dim = dim;
    EXPECT_THAT(why_not(wrong, device), Optional(HasSubstr(fmt::format("256, got {}", dim))));
  }
  wrong = problem;
  wrong.shape.keys = (1 << 29) + 1;
  EXPECT_THAT(why_not(wrong, device), Optional(HasSubstr("lengths must be at most")));
  wrong = problem;
  wrong.shape.batch = 1 << 20;
  EXPECT_THAT(why_not(wrong, device), Optional(HasSubstr("got 1048576 x 32 x 128")));
  wrong = problem;
  wrong.program = compile("", {.captures = std::vector<CaptureType>(60, {DType::kInt32, 1})});
  EXPECT_THAT(why_not(wrong, device), Optional(HasSubstr("the 60 captured tensors")));
}

}  // namespace
}  // namespace keel::attention::sm90
