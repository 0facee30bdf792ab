// Every time loop but sm80's compiles, with no GPU.
#include <vector>

#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "rnn/cuda/narrow/loop.h"
#include "rnn/cuda/resident/loop.h"
#include "rnn/cuda/source.h"
#include "rnn/sm90/pack.h"
#include "rnn/sm90/rows.h"
#include "rnn/sm90/steps.h"

namespace keel::rnn::cuda {
namespace {

using runtime::DeviceInfo;

jit::Source resident_source(const Problem& problem, Pass pass, const DeviceInfo& card) {
  const auto tiling = resident::plan_loop(problem, pass, card).value().tiling;
  return resident::loop_source({problem.cell, problem.dtype, tiling, problem.hidden % 4 == 0},
                               card);
}

Problem layer(Cell cell, DType dtype, int64_t batch, int64_t hidden) {
  return {cell, dtype, Precision::kTf32, false, 100, batch, hidden, hidden, hidden};
}

TEST(RnnLoopKernels, ResidentLoopsCompileWithoutSpillsOnHopper) {
  const Problem problem = layer(Cell::kLstm, DType::kFloat32, 256, 256);
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    jit::expect_no_spills(resident_source(problem, pass, cards::kH100));
  }
}

TEST(RnnLoopKernels, ResidentLoopsCompileForTheOtherCards) {
  const std::vector problems{layer(Cell::kRelu, DType::kFloat16, 17, 201),
                             layer(Cell::kGru, DType::kBFloat16, 4096, 64),
                             layer(Cell::kLstm, DType::kFloat32, 32, 512)};
  jit::spread_over_cards(problems, [](const Problem& problem, const DeviceInfo& card) {
    jit::expect_compiles(resident_source(problem, Pass::kForward, card));
    jit::expect_compiles(resident_source(problem, Pass::kBackward, card));
  });
}

TEST(RnnLoopKernels, NarrowLoopsCompileWithoutSpills) {
  const std::vector<narrow::Variant> variants{
      {{.pass = Pass::kBackward, .cell = Cell::kGru, .width = 1}, 50, 2},
      {{.dtype = DType::kFloat16, .width = 1}, 32}};
  jit::spread_over_cards(variants, [](const narrow::Variant& variant, const DeviceInfo& card) {
    jit::expect_no_spills(narrow::loop_source(variant, card));
  });
}

TEST(RnnLoopKernels, HopperStepsCompileWithoutSpills) {
  const std::vector<sm90::steps::Variant> variants{
      {{.pass = Pass::kBackward, .cell = Cell::kGru}, 128},
      {{.dtype = DType::kFloat16}, 64},
      {{.cell = Cell::kTanh, .dtype = DType::kBFloat16, .aligned = false}, 16}};
  for (const sm90::steps::Variant& variant : jit::sample(variants)) {
    const StripVariant& strip = variant.strip;
    jit::expect_no_spills(sm90::steps::step_source(variant, cards::kH100));
    jit::expect_no_spills(
        sm90::pack_source({strip.pass, strip.dtype, strip.aligned}, cards::kH100));
  }
}

TEST(RnnLoopKernels, LargeBatchLoopsCompileWithoutSpills) {
  const std::vector<sm90::rows::Variant> variants{
      {{.pass = Pass::kBackward}, 256},
      {{.cell = Cell::kGru}, 256},
      {{.cell = Cell::kTanh, .dtype = DType::kBFloat16, .aligned = false}, 201}};
  for (const sm90::rows::Variant& variant : jit::sample(variants)) {
    jit::expect_no_spills(sm90::rows::loop_source(variant, cards::kH100));
  }
}

TEST(RnnLoopKernels, StepwiseAndSmallKernelsCompileForTheOtherCards) {
  const std::vector<StripVariant> variants{
      {.pass = Pass::kBackward, .dtype = DType::kFloat64, .projects = true, .width = 1},
      {.dtype = DType::kFloat16, .projects = true},
      {.cell = Cell::kGru},
      {.pass = Pass::kBackward, .cell = Cell::kTanh, .dtype = DType::kBFloat16}};
  jit::spread_over_cards(variants, [](const StripVariant& variant, const DeviceInfo& card) {
    jit::expect_no_spills(cells_source(variant, card));
    jit::expect_no_spills(outputs_source(variant, card));
    jit::expect_no_spills(columns_source({variant.cell, variant.dtype, variant.width == 4}, card));
    jit::expect_no_spills(biases_source({variant.cell, variant.dtype}, card));
    jit::expect_no_spills(tables_source({}, card));
  });
}

}  // namespace
}  // namespace keel::rnn::cuda
