// Plans for real cards and made-up ones, with no GPU.
#include "rnn/sm80/plan.h"

#include <gtest/gtest.h>

#include "jit/cards.h"
#include "runtime/blas.h"

namespace keel::rnn::sm80 {
namespace {

using namespace cards;

const runtime::DeviceInfo kTiniest{"one multiprocessor", 8, 6, 1, 99 * 1024, 1 << 20};
const runtime::DeviceInfo kVast{"many multiprocessors", 12, 0, 1000, 99 * 1024, 1 << 30};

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
  SCOPED_TRACE(device.name);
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
        for (const auto& card :
             {kH100, kA100, kRtx4090, kB200, kRtx5090, kH100Slice, kTiniest, kVast}) {
          expect_sound(lstm(batch, 9, hidden), pass, card);
          expect_sound(lstm(batch, 9, hidden, hidden / 2), pass, card);
        }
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

TEST(RnnPlanning, LessSharedMemoryStreamsWeightsSooner) {
  const auto is_resident = [](int64_t hidden, const runtime::DeviceInfo& card) {
    return plan_loop(lstm(32, 9, hidden), Pass::kForward, true, card).schedule.weights_are_resident;
  };
  EXPECT_TRUE(is_resident(256, kRtx4090));
  EXPECT_FALSE(is_resident(512, kRtx4090));
  EXPECT_TRUE(is_resident(512, kA100));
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
  EXPECT_FALSE(multiplies_itself(layer, kH100));
  layer.precision = Precision::kTf32x3;
  EXPECT_TRUE(multiplies_itself(layer, kH100));
  layer.dtype = DType::kBFloat16;
  EXPECT_FALSE(multiplies_itself(layer, kH100));
  EXPECT_TRUE(multiplies_itself(lstm(512, 1, 512), kH100));
  EXPECT_FALSE(multiplies_itself(lstm(4096, 1, 2048), kH100));
}

TEST(RnnPlanning, CardsWithSlowFloat64LeaveIeeeProductsToCublas) {
  Problem step = lstm(512, 1, 512);
  step.precision = Precision::kIeee;
  for (const auto& card : {kA100, kH100, kB200}) EXPECT_TRUE(multiplies_itself(step, card));
  for (const auto& card : {kRtx4090, kRtx5090}) EXPECT_FALSE(multiplies_itself(step, card));
}

TEST(RnnPlanning, PartialSumsFitTheWorkspace) {
  EXPECT_LE(sizeof(float) * kPanelLines * kPanelLines * product_splits(1, 1 << 30, kVast),
            runtime::kProductWorkspaceBytes);
}

}  // namespace
}  // namespace keel::rnn::sm80
