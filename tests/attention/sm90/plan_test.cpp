#include "attention/sm90/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <random>
#include <utility>

#include "attention/compiler/tracer.h"
#include "attention/cuda/examples.h"
#include "attention/cuda/limits.h"
#include "attention/sm90/alternatives.h"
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
  const compiler_test::Tracer t;
  const std::shared_ptr<const Program> causal = compile(t.text(t.s, t.k <= t.q), {});
};

TEST_F(Planning, LargeProblemsShareOneBlockForEachMultiprocessor) {
  problem.program = causal;
  const Plan plan = plan_forward(problem, device);
  EXPECT_EQ(plan.launch.blocks, 132);
  EXPECT_EQ(plan.work.schedule.slices, 128);
  EXPECT_EQ(plan.work.schedule.tiles, 64);
  EXPECT_TRUE(plan.needs_counter);
}

TEST_F(Planning, SmallProblemsGetABlockForEachItem) {
  problem.shape = {1, 6, 6, 129, 300, 128, 128};
  EXPECT_EQ(plan_forward(problem, device).launch.blocks, 6 * 2);
  EXPECT_EQ(plan_backward(problem, device).launch.blocks, 6 * 3);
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

TEST_F(Planning, ADeterministicPassRunsFewerWideHeadsSideBySide) {
  problem.deterministic = true;
  problem.shape = {4, 32, 32, 8192, 8192, 128, 128};
  EXPECT_EQ(plan_backward(problem, device).work.schedule.slices_per_round, 8);
  problem.shape.head_dim = problem.shape.value_dim = 256;
  EXPECT_EQ(plan_backward(problem, device).work.schedule.slices_per_round, 4);
}

TEST_F(Planning, LengthsDoNotChangeTheKernelsThatAreCompiled) {
  for (const int dim : {32, 64, 128, 256}) {
    problem.shape = {4, 32, 32, 8192, 8192, dim, dim};
    const auto compiled = forward_variants(problem);
    EXPECT_THAT(compiled, testing::Contains(variant()));
    problem.shape = {1, 3, 1, 1, 77, dim, dim};
    EXPECT_EQ(forward_variants(problem), compiled);
    EXPECT_THAT(compiled, testing::Contains(variant()));
  }
}

// The shapes are those of test_accuracy_tilings.py.
TEST_F(Planning, TheHeightOfATileFollowsTheLengths) {
  const auto rows_for = [&](int batch, int heads, int queries, int keys, int dim) {
    problem.shape = {batch, heads, heads, queries, keys, dim, dim};
    return plan_forward(problem, device).tiles.queries.rows;
  };
  for (const int dim : {64, 72, 96, 128}) {
    EXPECT_EQ(rows_for(2, 33, 750, 777, dim), 192) << dim;
    EXPECT_EQ(rows_for(2, 33, 250, 1000, dim), 128) << dim;
    EXPECT_EQ(rows_for(70, 6, 49, 49, dim), dim == 64 ? 64 : 128) << dim;
  }
  problem.program = causal;
  EXPECT_EQ(rows_for(2, 33, 750, 777, 72), 192);
  EXPECT_EQ(rows_for(2, 33, 750, 777, 128), 128);
  problem.inputs.block_mask = BlockMask{{}, 128, 128};
  EXPECT_EQ(rows_for(2, 33, 750, 777, 72), 128);
}

TEST_F(Planning, FewTilesOfKeysAreSplitAmongItems) {
  const auto splits_for = [&](const Shape& shape) {
    problem.shape = shape;
    return plan_backward(problem, device).work.schedule.splits;
  };
  EXPECT_EQ(splits_for({4, 32, 32, 8192, 8192, 128, 128}), 1);
  EXPECT_EQ(splits_for({2, 33, 33, 750, 777, 128, 128}), 1);
  EXPECT_GE(splits_for({1, 12, 12, 32760, 512, 128, 128}), 5);
  problem.program = causal;
  EXPECT_GE(splits_for({2, 7, 1, 1300, 300, 128, 128}), 8);
  EXPECT_EQ(splits_for({1, 28, 4, 3000, 3000, 128, 128}), 3);
  EXPECT_EQ(splits_for({1, 32, 8, 4096, 4096, 128, 128}), 1);
  compiler_test::pack(problem, 2);
  EXPECT_GT(splits_for({1, 8, 1, 1000, 580, 64, 64}), 1);
  compiler_test::pack(problem, 500);
  EXPECT_EQ(splits_for({1, 8, 1, 1000, 1000, 64, 64}), 1);
}

TEST(PackedStrips, ThoseOfSequencesWithSeveralTilesOfKeysDoNotOverlap) {
  std::mt19937 dice(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat.
  for (int trial = 0; trial < 200; ++trial) {
    unsigned query = 0;
    unsigned key = 0;
    unsigned end = 0;
    constexpr unsigned kSequences = 40;
    for (unsigned number = 0; number < kSequences; ++number) {
      const unsigned queries = dice() % 100;
      const unsigned keys = dice() % 4 == 0 ? kFewestBackwardKeys + dice() % 3 : dice() % 2;
      if (keys > kFewestBackwardKeys) {
        ASSERT_GE(first_packed_strip(number, query, key), end);
        end = first_packed_strip(number, query, key) + (queries + kStripRows - 1) / kStripRows;
      }
      query += queries;
      key += keys;
    }
    EXPECT_LE(end, first_packed_strip(kSequences, query, key) + 1);
  }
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
