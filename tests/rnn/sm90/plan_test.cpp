// Plans for made-up devices, and ptxas's report on the kernels. Neither needs a GPU.
#include "rnn/sm90/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "jit/full_speed.h"
#include "rnn/sm90/backend.h"
#include "rnn/sm90/source.h"

namespace keel::rnn::sm90 {
namespace {

const runtime::DeviceInfo kH100{"H100", 9, 0, 132, 227 * 1024, 50 << 20};
const runtime::DeviceInfo kSlice{"H100 MIG 1g", 9, 0, 16, 227 * 1024, 6 << 20};

Problem lstm(int64_t batch, int64_t steps, int64_t hidden, int64_t projection = 0) {
  return {.precision = Precision::kTf32,
          .projects = projection > 0,
          .steps = steps,
          .batch = batch,
          .inputs = hidden,
          .hidden = hidden,
          .outputs = projection > 0 ? projection : hidden};
}

void expect_sound(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  const Plan plan = plan_loop(problem, pass, true, device);
  const Schedule& schedule = plan.schedule;
  // More blocks than multiprocessors would wait for each other for ever.
  EXPECT_LE(plan.blocks, device.multiprocessors);
  EXPECT_LE(plan.shared_bytes, device.shared_bytes_per_block);
  EXPECT_GE(plan.blocks / schedule.slices * schedule.row_items_per_block, schedule.row_items);
  EXPECT_GE(plan.row_tiles * kPatchSide, problem.batch);
  EXPECT_EQ(kWarps % schedule.splits, 0);
  for (int i = 0; i < plan.phases; ++i) {
    const Phase& phase = schedule.phases[i];
    EXPECT_GE(schedule.slices * phase.unit_items_per_block, phase.unit_items);
    EXPECT_GE(phase.unit_items * plan.variant.tile_units * kPatchSide, phase.units);
  }
}

TEST(RnnPlanning, EveryPlanCoversItsLayerAndFitsItsDevice) {
  for (const int64_t batch : {1, 17, 300, 4100, 1 << 20}) {
    for (const int64_t hidden : {2, 100, 256, 1100, 9000}) {
      for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
        expect_sound(lstm(batch, 9, hidden), pass, kH100);
        expect_sound(lstm(batch, 9, hidden, hidden / 2), pass, kSlice);
      }
    }
  }
}

TEST(RnnPlanning, SmallBatchesSplitTheTermsAmongWarps) {
  const Plan plan = plan_loop(lstm(32, 512, 512), Pass::kForward, true, kH100);
  EXPECT_EQ(plan.schedule.splits, kWarps);
  EXPECT_TRUE(plan.schedule.weights_are_resident);
}

TEST(RnnPlanning, LargeBatchesShareOperandsAmongPatches) {
  const Plan plan = plan_loop(lstm(4096, 24, 256), Pass::kBackward, true, kH100);
  EXPECT_EQ(plan.variant.tile_rows * plan.variant.tile_units, 4);
  EXPECT_EQ(plan.blocks, 128);
  EXPECT_TRUE(plan.schedule.weights_are_resident);
}

TEST(RnnPlanning, WideLayersStreamTheirWeights) {
  EXPECT_FALSE(
      plan_loop(lstm(4, 9, 1024), Pass::kForward, true, kH100).schedule.weights_are_resident);
}

TEST(RnnPlanning, OneAlignedStepTakesOneLaunch) {
  EXPECT_TRUE(takes_single_step(lstm(4096, 1, 256), true, kH100));
  EXPECT_TRUE(takes_single_step(lstm(1, 1, 64), true, kH100));
  EXPECT_FALSE(takes_single_step(lstm(4096, 1, 256), false, kH100));
  EXPECT_FALSE(takes_single_step(lstm(4096, 2, 256), true, kH100));
  EXPECT_FALSE(takes_single_step(lstm(4096, 1, 255), true, kH100));
  EXPECT_FALSE(takes_single_step(lstm(4096, 1, 256, 64), true, kH100));
  EXPECT_FALSE(takes_single_step(lstm(4, 1, 2048), true, kH100));
}

TEST(RnnPlanning, OurOwnProductServesTf32x3AndModestSteps) {
  Problem layer = lstm(4096, 24, 256);
  EXPECT_FALSE(multiplies_itself(layer));
  layer.precision = Precision::kTf32x3;
  EXPECT_TRUE(multiplies_itself(layer));
  layer.dtype = DType::kBFloat16;
  EXPECT_FALSE(multiplies_itself(layer));
  EXPECT_TRUE(multiplies_itself(lstm(512, 1, 512)));
  EXPECT_FALSE(multiplies_itself(lstm(4096, 1, 2048)));
}

TEST(RnnPlanning, RefusalsGiveTheRequirementAndTheValue) {
  using testing::HasSubstr;
  using testing::Optional;
  EXPECT_EQ(why_not(lstm(8, 8, 8), kH100), std::nullopt);
  EXPECT_THAT(why_not(lstm(8, 8, 8), {"A100", 8, 0}), Optional(HasSubstr("the A100 has 8.0")));
  EXPECT_THAT(why_not(lstm(1 << 16, 1 << 15, 1), kH100), Optional(HasSubstr("32768 x 65536")));
}

TEST(RnnHopperKernels, TheDefaultLoopsRunAtFullSpeed) {
  jit::expect_full_speed(
      loop_source(plan_loop(lstm(32, 9, 512), Pass::kForward, true, kH100).variant));
  jit::expect_full_speed(
      loop_source(plan_loop(lstm(4096, 9, 256), Pass::kBackward, true, kH100).variant));
}

TEST(RnnHopperKernels, TheOtherKernelsCompile) {
  const Variant variant{.cell = Cell::kGru, .dtype = DType::kBFloat16};
  for (const jit::Source& source : {pack_source(variant), bias_source(variant),
                                    step_source(variant), partial_sums_source({})}) {
    jit::expect_full_speed(source);
  }
  EXPECT_FALSE(jit::compile(product_source({.left_transposed = true})).cubin.empty());
}

}  // namespace
}  // namespace keel::rnn::sm90
