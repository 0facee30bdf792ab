#include "attention/sm90/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <utility>

#include "attention/compiler/tracer.h"
#include "attention/cuda/examples.h"
#include "attention/cuda/limits.h"
#include "attention/sm90/tensor_maps.h"
#include "attention/sm90/tiling.h"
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
  EXPECT_EQ(plan.launch.blocks, 132);
  EXPECT_EQ(plan.work.schedule.slices, 128);
  EXPECT_EQ(plan.work.schedule.tiles, 64);
  EXPECT_TRUE(plan.needs_counter);
}

TEST_F(Planning, SmallProblemsGetABlockForEachItem) {
  problem.shape = {1, 6, 2, 129, 300, 64, 64};
  EXPECT_EQ(plan_forward(problem, device).launch.blocks, 6 * 2);
  EXPECT_EQ(plan_backward(problem, device).launch.blocks, 2 * 3);
  EXPECT_FALSE(plan_forward(problem, device).needs_counter);
}

TEST_F(Planning, AFewRoundsOfEqualItemsNeedNoCounter) {
  problem.shape = {16, 12, 12, 197, 197, 64, 64};
  EXPECT_FALSE(plan_backward(problem, device).needs_counter);
  problem.deterministic = true;
  EXPECT_TRUE(plan_backward(problem, device).needs_counter);
}

TEST_F(Planning, ARoundHoldsWholeGroupsOfHeadsWhoseKeysFitInL2) {
  EXPECT_EQ(plan_forward(problem, device).work.schedule.slices_per_round, 4);
  problem.shape = {4, 30, 10, 8192, 8192, 128, 128};
  EXPECT_EQ(plan_forward(problem, device).work.schedule.slices_per_round, 4 * 3);
  problem.shape.keys = 1 << 20;
  EXPECT_EQ(plan_forward(problem, device).work.schedule.slices_per_round, 3);
  problem.shape.keys = 0;
  EXPECT_EQ(plan_forward(problem, device).work.schedule.slices_per_round, 4 * 30);
}

TEST_F(Planning, LengthsDoNotChangeTheKernel) {
  const Variant before = variant();
  problem.shape = {1, 3, 1, 1, 77, 128, 128};
  EXPECT_EQ(variant(), before);
}

TEST_F(Planning, WidthsAreApartAndNotPaddedToAPowerOfTwo) {
  for (const auto& [dim, width] : {std::pair{1, 16}, {72, 80}, {80, 80}, {96, 96}, {192, 192}}) {
    problem.shape.head_dim = dim;
    for (const auto plan : {plan_forward, plan_backward}) {
      const Operands operands = plan(problem, device).variant.operands;
      EXPECT_EQ(operands.qk_width, width);
      EXPECT_EQ(operands.value_width, 128);
    }
  }
}

TEST_F(Planning, ThePartsOfEveryWidthCoverItsColumns) {
  for (int dim = 1; dim <= kMostHeadDim; ++dim) {
    for (const int other : {1, 128, 512}) {
      for (const auto& [qk, value] : {std::pair{dim, other}, {other, dim}}) {
        problem.shape.head_dim = qk;
        problem.shape.value_dim = value;
        EXPECT_GE(variant().operands.qk_width, qk);
        EXPECT_LE(variant().operands.value_width, kWidestSums);
        EXPECT_GE(2 * variant().operands.value_width, value);

        const Variant backward = plan_backward(problem, device).variant;
        const int parts = backward_tiling(backward).parts;
        EXPECT_GE(backward.operands.qk_width * parts, qk);
        EXPECT_GE(backward.operands.value_width * parts, value);
        EXPECT_LE(backward.operands.qk_width, kWidestSums);
        EXPECT_EQ(backward.operands.qk_width % (backward.operands.qk_width > 128 ? 32 : 16), 0);
      }
    }
  }
}

TEST_F(Planning, PackedSequencesShareATileAmongTheHeadsOfAGroup) {
  problem.shape = {1, 32, 8, 1000, 1000, 128, 128};
  compiler_test::pack(problem, 10);
  const Plan plan = plan_forward(problem, device);
  EXPECT_EQ(plan.tiles.heads, 4);
  EXPECT_EQ(plan.tiles.queries.rows, 32);
  EXPECT_EQ(plan.work.schedule.slices, 8);
  EXPECT_EQ(plan.work.schedule.tiles, 1000 / 32 + 10 + 1);

  const compiler_test::Tracer t;
  problem.program = compile(t.text(t.s + to_float(t.h), t.always), {});
  EXPECT_EQ(variant().heads, 1);
}

TEST_F(Planning, TmaTakesThePagesThatHoldWholeBoxes) {
  compiler_test::pack(problem, 10);
  for (const auto& [size, rows] :
       {std::pair{256, 128}, {48, 16}, {8, 8}, {4, 0}, {1, 0}, {17, 0}}) {
    compiler_test::page(problem, size);
    EXPECT_EQ(variant().page_box_rows, rows) << size;
  }
  compiler_test::page(problem, 16, /*pages=*/0);
  EXPECT_EQ(variant().page_box_rows, 0);
}

TEST_F(Planning, ARaggedViewReachesEachRowOfEachPage) {
  compiler_test::page(problem, 48);
  const TensorView& pool = problem.inputs.key;
  const auto [view, page_step, slot_step] = ragged_view(pool);
  // The second of 5 rows that end at slot 21 of page 7, in head 3.
  const std::array<int64_t, 4> at{device::kRaggedRows, 7 * page_step + 21 * slot_step, 3,
                                  device::kRaggedRows - 5 + 1};
  uint64_t bytes = 0;
  for (int dim = 0; dim < 4; ++dim) {
    EXPECT_LT(at.at(dim), view.sizes.at(dim));
    bytes += static_cast<uint64_t>(at.at(dim)) * static_cast<uint64_t>(2 * view.strides.at(dim));
  }
  EXPECT_EQ(bytes, 2 * (7 * pool.strides[0] + 3 * pool.strides[1] + 17 * pool.strides[2]));
}

TEST_F(Planning, AScoreIsUnmodifiedOnlyUnderAPositiveScale) {
  EXPECT_TRUE(variant().unmodified);
  for (const float scale : {0.0F, -1.0F}) {
    problem.inputs.scale = scale;
    EXPECT_FALSE(variant().unmodified);
  }
  const compiler_test::Tracer t;
  problem.inputs.scale = 1;
  problem.program = compile(t.text(t.s * 2, t.always), {});
  EXPECT_FALSE(variant().unmodified);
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

TEST_F(Planning, Float32AndOtherCardsAreLeftToTheNextBackEnd) {
  EXPECT_EQ(why_not(problem, device), std::nullopt);
  EXPECT_THAT(why_not(problem, cards::kA100), Optional(HasSubstr("Hopper")));
  problem.inputs.query.dtype = DType::kFloat32;
  EXPECT_THAT(why_not(problem, device), Optional(HasSubstr("float32")));
  EXPECT_EQ(cuda::why_not(problem, device), std::nullopt);
}

TEST_F(Planning, RefusalsGiveTheRequirementAndTheValue) {
  EXPECT_EQ(cuda::why_not(problem, device), std::nullopt);
  EXPECT_THAT(cuda::why_not(problem, cards::kT4), Optional(HasSubstr("the T4 has 7.5")));

  Problem wrong = problem;
  wrong.inputs.query.dtype = DType::kFloat64;
  EXPECT_THAT(cuda::why_not(wrong, device),
              Optional(HasSubstr("bfloat16 or float16, got float64")));
  for (const int dim : {0, 513}) {
    wrong = problem;
    wrong.shape.value_dim = dim;
    EXPECT_THAT(cuda::why_not(wrong, device), Optional(HasSubstr(fmt::format("512, got {}", dim))));
  }
  wrong = problem;
  wrong.shape.keys = (1 << 29) + 1;
  EXPECT_THAT(cuda::why_not(wrong, device), Optional(HasSubstr("lengths must be at most")));
  wrong = problem;
  wrong.shape.batch = 1 << 20;
  EXPECT_THAT(cuda::why_not(wrong, device), Optional(HasSubstr("got 1048576 x 32 x 512")));
  wrong = problem;
  wrong.program = compile("", {.captures = std::vector<CaptureType>(60, {DType::kInt32, 1})});
  EXPECT_THAT(cuda::why_not(wrong, device), Optional(HasSubstr("the 60 captured tensors")));
}

}  // namespace
}  // namespace keel::attention::sm90
