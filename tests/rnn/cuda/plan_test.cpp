// The choice of a time loop and its tiling, for real cards and made-up ones, with no GPU.
#include "rnn/cuda/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <stdexcept>

#include "base/dtype.h"
#include "jit/cards.h"
#include "rnn/cuda/backend.h"

namespace keel::rnn::cuda {
namespace {

using namespace cards;
using enum DType;

const runtime::DeviceInfo kTiniest{"one multiprocessor", 9, 0, 1, 227 * 1024, 1 << 20};

Problem layer(int64_t batch, int64_t steps, int64_t hidden, DType dtype = kFloat32,
              Cell cell = Cell::kLstm) {
  return {.cell = cell,
          .dtype = dtype,
          .precision = Precision::kTf32,
          .steps = steps,
          .batch = batch,
          .inputs = hidden,
          .hidden = hidden,
          .outputs = hidden};
}

void expect_loop(Loop loop, const Problem& problem, const runtime::DeviceInfo& card = kH100) {
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    EXPECT_EQ(plan_pass(problem, pass, card).loop, loop) << problem.batch << " " << problem.hidden;
  }
}

void for_many_layers(const auto& check) {
  for (const int64_t batch : {1, 17, 300, 1 << 20}) {
    for (const int64_t hidden : {1, 30, 201, 256, 650, 1024, 4096, 9001}) {
      for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kTanh}) {
        for (const DType dtype : {kFloat32, kBFloat16}) {
          check(layer(batch, 9, hidden, dtype, cell), Pass::kForward);
          check(layer(batch, 9, hidden, dtype, cell), Pass::kBackward);
        }
      }
    }
  }
}

void expect_sound(const resident::Plan& plan, const Problem& problem,
                  const runtime::DeviceInfo& card) {
  const resident::Tiling& tiling = plan.tiling;
  // More blocks than multiprocessors would wait for each other for ever.
  EXPECT_LE(plan.groups * tiling.slices(), card.multiprocessors);
  EXPECT_LE(tiling.shared_bytes(), card.shared_bytes_per_block);
  EXPECT_GE(tiling.all_units(), problem.hidden);
  EXPECT_LE(tiling.strips(), kThreads);
  EXPECT_EQ(tiling.strips() * tiling.width(), tiling.rows * tiling.units);
  EXPECT_GE(kWarps / tiling.splits * tiling.warp_tiles() * resident::kTileLines, tiling.lines());
  const int words = tiling.splits * tiling.warp_chunks() * resident::kChunkWords;
  EXPECT_GE(4 * words, tiling.terms() * tiling.element_bytes);
  EXPECT_GE(tiling.operand_pitch(), words);
  // Two rows of 16 words, and four of 8 words that lie two rows apart, each cover the 32 banks.
  EXPECT_EQ(tiling.operand_pitch() % 32, 16);
  EXPECT_EQ(2 * tiling.sum_pitch() % 32, 8);
}

TEST(RnnLoopPlanning, ResidentPlansCoverTheirLayerAndFitTheirDevice) {
  for (const auto& card : {kH100, kA100, kRtx4090, kRtx5090, kH100Slice, kTiniest}) {
    for_many_layers([&](const Problem& problem, Pass pass) {
      if (const auto plan = resident::plan_loop(problem, pass, card))
        expect_sound(*plan, problem, card);
    });
  }
}

TEST(RnnLoopPlanning, HopperPlansCoverTheirLayerAndFitTheirDevice) {
  for (const auto& card : {kH100, kH100Slice, kTiniest}) {
    for_many_layers([&](const Problem& problem, Pass pass) {
      const sm90::Plan plan = sm90::plan_steps(problem, pass, card);
      const int64_t terms =
          pass == Pass::kForward ? problem.hidden : problem.gates() * plan.tiling.gate_stride;
      EXPECT_GE(plan.tiling.panels * sm90::kLineBytes, terms * size_of(problem.dtype));
      EXPECT_GE(plan.tiling.gate_stride, problem.hidden);
      EXPECT_LE(plan.tiling.splits, std::min(plan.tiling.panels, card.multiprocessors));
      EXPECT_LE(sm90::shared_bytes_for(plan.columns), card.shared_bytes_per_block);
    });
  }
}

TEST(RnnLoopPlanning, LargeBatchesReadEachPanelOnceATurnAndFitTheirDevice) {
  for_many_layers([&](const Problem& problem, Pass pass) {
    if (!sm90::estimate_rows(problem, pass, kH100)) return;
    const sm90::RowsTiling tiling = sm90::rows_tiling(problem, pass);
    EXPECT_LE(tiling.shared_bytes(), kH100.shared_bytes_per_block);
    const unsigned count = tiling.tiles() * tiling.panels();
    std::set<unsigned> panels;
    for (unsigned i = 0; i < count; ++i) panels.insert(tiling.panel_at(i));
    EXPECT_EQ(panels.size(), count);
    EXPECT_EQ(*panels.rbegin(), count - 1);
  });
}

TEST(RnnLoopPlanning, PanelsGiveEveryChunkAPlaceOfItsOwn) {
  constexpr int kTileLines = 48;
  constexpr int kPanels = 3;
  std::set<int64_t> offsets;
  for (int line = 0; line < 2 * kTileLines; ++line) {
    for (int byte = 0; byte < kPanels * sm90::kLineBytes; byte += 16) {
      const int64_t offset = sm90::offset_in_panels(line, byte, kTileLines, kPanels);
      offsets.insert(offset);
      // The hardware's swizzle XORs an address's bits 7 to 9 into its bits 4 to 6.
      const int64_t plain = offset ^ (offset >> 3 & 0x70);
      EXPECT_EQ(plain % sm90::kLineBytes, byte % sm90::kLineBytes);
      EXPECT_EQ(plain / sm90::kLineBytes % kTileLines, line % kTileLines);
    }
  }
  EXPECT_EQ(offsets.size(), 2 * kTileLines * kPanels * sm90::kLineBytes / 16);
  EXPECT_EQ(*offsets.rbegin(), 16 * (offsets.size() - 1));
}

TEST(RnnLoopPlanning, SmallAndMediumLayersKeepTheirWeightsInRegisters) {
  expect_loop(Loop::kNarrow, layer(8, 128, 64));
  expect_loop(Loop::kResident, layer(2, 128, 128));
  expect_loop(Loop::kResident, layer(256, 128, 256));
  expect_loop(Loop::kResident, layer(32, 400, 1024, kFloat16));
  expect_loop(Loop::kResident, layer(32, 128, 256, kBFloat16, Cell::kRelu), kRtx4090);
  EXPECT_EQ(plan_pass(layer(8192, 16, 64), Pass::kForward, kH100).resident.tiling.slices(), 1);
}

TEST(RnnLoopPlanning, LargeBatchesKeepTheirStateInOneThreadBlock) {
  expect_loop(Loop::kSm90Rows, layer(4096, 24, 256));
}

TEST(RnnLoopPlanning, LargeStepsAreLargeProducts) {
  for (const Problem& problem : {layer(128, 64, 2048, kFloat16), layer(4096, 16, 1024)}) {
    expect_loop(Loop::kSm90Steps, problem);
    expect_loop(Loop::kStepwise, problem, kA100);
  }
}

TEST(RnnLoopPlanning, ExactProductsAndProjectionsTakeTheGeneralLoops) {
  for (Problem exact :
       {layer(32, 128, 256), layer(4096, 32, 128), layer(4096, 24, 256, kFloat32, Cell::kGru)}) {
    exact.precision = Precision::kIeee;
    expect_loop(Loop::kSm80, exact);
  }
  Problem projected = layer(32, 128, 256);
  projected.projects = true;
  projected.outputs = 64;
  expect_loop(Loop::kSm80, projected);
  expect_loop(Loop::kStepwise, layer(32, 128, 256, kFloat64));
}

TEST(RnnLoopPlanning, APackedBatchIsEstimatedByItsRealSteps) {
  const Problem padded = layer(8192, 64, 256);
  Problem packed = padded;
  packed.padding = padded.rows() / 2;
  EXPECT_LT(1.5 * plan_pass(packed, Pass::kForward, kH100).microseconds,
            plan_pass(padded, Pass::kForward, kH100).microseconds);
}

TEST(RnnLoopPlanning, APreferredLoopIsTakenWhereItCanRun) {
  const auto loop_for = [](const Problem& problem, std::string_view name) {
    return plan_pass(problem, Pass::kForward, kH100, loop_named(name)).loop;
  };
  EXPECT_EQ(loop_for(layer(8, 128, 64), "sm90-steps"), Loop::kSm90Steps);
  EXPECT_EQ(loop_for(layer(8, 128, 64), "sm80"), Loop::kSm80);
  EXPECT_EQ(loop_for(layer(8, 128, 64), "stepwise"), Loop::kStepwise);
  EXPECT_EQ(loop_for(layer(8, 128, 64, kFloat64), "resident"), Loop::kStepwise);
  EXPECT_THROW(loop_named("fast"), std::invalid_argument);
}

TEST(RnnLoopPlanning, RefusalsGiveTheRequirementAndTheValue) {
  using testing::HasSubstr;
  using testing::Optional;
  EXPECT_EQ(why_not(layer(8, 8, 8), kH100), std::nullopt);
  EXPECT_THAT(why_not(layer(8, 8, 8), kT4), Optional(HasSubstr("the T4 has 7.5")));
  for (const auto& card : kBesidesHopper) EXPECT_EQ(why_not(layer(8, 8, 8), card), std::nullopt);
  EXPECT_THAT(why_not(layer(1 << 16, 1 << 15, 1), kH100), Optional(HasSubstr("32768 x 65536")));
}

}  // namespace
}  // namespace keel::rnn::cuda
