// Compiles the kernels with NVRTC, which needs no GPU, and reads ptxas's report. A kernel is clean
// if it spills nothing, and ptxas neither serialises its products nor ignores its registers' split.
#include <gtest/gtest.h>

#include <array>

#include "attention/cuda/examples.h"
#include "attention/cuda/work_list.h"
#include "attention/sm80/plan.h"
#include "attention/sm80/source.h"
#include "attention/sm90/alternatives.h"
#include "attention/sm90/source.h"
#include "attention/sm90/tiling.h"
#include "jit/cards.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"

namespace keel::attention::compiler_test {
namespace {

using jit::expect_no_spills;
using sm90::Pass;

class Kernels : public testing::Test, public KernelTracer {
 protected:
  jit::Source source(Value score, Value mask, const Call& call) const {
    const Problem problem = problem_for(score, mask, call);
    const Program& program = *problem.program;
    if (call.pass == Pass::kClassify) {
      return cuda::classify_source(program, {.pass = Pass::kClassify}, cards::kH100);
    }
    return call.dtype == DType::kFloat32
               ? sm80::program_source(program, sm80::plan_variant(problem, call.pass), cards::kH100)
               : sm90::program_source(program, sm90::plan_variant(problem, call.pass),
                                      cards::kH100);
  }

  void expect_both_passes_clean(Value score, Value mask, Call call = {}) const {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      call.pass = pass;
      expect_no_spills(source(score, mask, call));
    }
  }

  void expect_whole_call_clean(Value mask, const Call& call) const {
    expect_both_passes_clean(s, mask, call);
    const auto variant = sm90::plan_variant(problem_for(s, mask, call), Pass::kBackward);
    expect_no_spills(sm90::finish_source(variant, cards::kH100));
  }

  Value d = abs(q - k);
  Value alibi = s - to_float(d) * call(Op::kExp2, -(to_float(h) + 1));
};

TEST_F(Kernels, BothDtypesAreClean) {
  const auto calls = std::to_array<Call>({{.dtype = DType::kFloat16},
                                          {.dtype = DType::kFloat16, .head_dim = 64},
                                          {.head_dim = 128},
                                          {.head_dim = 64}});
  for (const Call& call : jit::sample(calls)) expect_whole_call_clean(always, call);
}

TEST_F(Kernels, EachRowOfTheTablesIsCleanAtItsWidestUnderACausalMask) {
  for (const int width : {80, 96, 128, 256, 384, 512}) {
    expect_whole_call_clean(k <= q, {.head_dim = width});
  }
  expect_whole_call_clean(k <= q, {.head_dim = 192, .value_dim = 128});
}

TEST_F(Kernels, EachTallAndShortTilingIsCleanAtItsWidest) {
  const auto expect_clean = [&](Value score, Value mask, int width) {
    const Problem problem = problem_for(score, mask, {.head_dim = width});
    for (const cuda::Variant& variant : sm90::forward_variants(problem)) {
      if (variant.alternative < 0) continue;
      expect_no_spills(sm90::program_source(*problem.program, variant, cards::kH100));
    }
  };
  for (const int width : {64, 96, 128}) expect_clean(s, always, width);
  expect_clean(s, (k <= q) | (k < 4), 80);
  expect_clean(alibi, causal_documents(), 64);
  expect_no_spills(sm90::shares_source(DType::kFloat16, cards::kH100));
}

TEST_F(Kernels, EachOtherWidthIsClean) {
  for (const int width : {16, 32, 48, 112, 160, 192, 224, 320, 448}) {
    if (jit::wants_every_kernel()) {
      expect_whole_call_clean(always, {.head_dim = width});
    } else {
      expect_no_spills(source(s, always, {.pass = Pass::kBackward, .head_dim = width}));
    }
  }
}

// At a width of 128, dK and dV take half the registers, and most programs spill a few.
TEST_F(Kernels, Float32OfWidth64IsClean) {
  expect_both_passes_clean(s, k <= q, {.dtype = DType::kFloat32, .head_dim = 64, .block = 128});
}

TEST_F(Kernels, TheReferenceScoresAreClean) {
  const std::array scores{s + to_float(d),
                          s + to_float(d * 2),
                          s * 2,
                          alibi,
                          s + to_float(q + k) * 0.01,
                          s * call(Op::kExp, to_float(d) * -0.1),
                          s + call(Op::kSin, to_float(q - k) * 6.2831853 / 64) * 0.1,
                          s - call(Op::kLog, to_float(d) + 1)};
  for (const Value score : jit::sample(scores)) expect_both_passes_clean(score, always);
}

TEST_F(Kernels, TheReferenceMasksAreClean) {
  const std::array masks{k <= q,
                         d <= 256,
                         equal(q / 64, k / 64),
                         equal((q + k) % 2, 0),
                         equal(h % 2, 0) & (k <= q),
                         equal(k % 4, 0) | equal(q, k),
                         (k <= q) | (k < 4),
                         equal(d & (d - 1), 0)};
  for (const Value mask : jit::sample(masks)) expect_both_passes_clean(s, mask, {.block = 128});
}

TEST_F(Kernels, FittedTilesAreClean) {
  for (const Pass pass : jit::sample(std::array{Pass::kForward, Pass::kBackward})) {
    expect_no_spills(source(s, equal(k % 4, 0) | equal(q, k), {.pass = pass, .block = 128}));
    expect_no_spills(source(alibi, equal(d % 3, 0), {.pass = pass, .head_dim = 64}));
  }
  expect_no_spills(source(s, d <= 32, {}));
}

TEST_F(Kernels, NarrowHeadsAreCleanWithKeysInRegistersOrNot) {
  Call narrow{.pass = Pass::kBackward, .head_dim = 64, .block = 128};
  expect_no_spills(source(s, causal_documents(), narrow));
  expect_no_spills(source(s, equal(q / 64, k / 64) | (k < 4), narrow));
  narrow.drops = narrow.deterministic = true;
  expect_no_spills(source(alibi, k <= q, narrow));
}

TEST_F(Kernels, ForwardDropoutMaxScoresAndTheDeterministicPassAreClean) {
  expect_no_spills(source(s, always, {.drops = true, .finds_max_scores = true}));
  expect_no_spills(source(s, always, {.pass = Pass::kBackward, .deterministic = true}));
}

TEST_F(Kernels, ALearnedRelativeBiasIsClean) {
  trains = true;
  expect_both_passes_clean(s + load(kFloats, d), always);
}

TEST_F(Kernels, ADenseBiasAndMaskArePrefetched) {
  Problem problem = problem_for(s, always, {.head_dim = 64});
  problem.program = compile(
      "score float;batch int;head int;query int;key int;"
      "load float 0 1 2 3 4;add float 0 5;load bool 1 3 4;return 6 7",
      {.captures = {{DType::kBFloat16, 4}, {DType::kBool, 2}}});
  for (const Pass pass : jit::sample(std::array{Pass::kForward, Pass::kBackward})) {
    const jit::Source source =
        sm90::program_source(*problem.program, sm90::plan_variant(problem, pass), cards::kH100);
    EXPECT_THAT(source.text, testing::ContainsRegex(
                                 "prefetch.op::Capture<BFloat16, 4>.*prefetch.op::Capture<u8, 2>"));
    jit::expect_compiles(source);
  }
}

TEST_F(Kernels, EveryKindOfTrainedLoadCompiles) {
  trains = true;
  const Value score = s * load(kFloats, h) + load(kFloats, q + b) + load(kFloats, q * k);
  Call call{.pass = Pass::kBackward, .head_dim = 64, .drops = true};
  for (const bool is_packed_and_deterministic : jit::sample(std::array{true, false})) {
    call.packed = call.deterministic = is_packed_and_deterministic;
    jit::expect_compiles(source(score, k <= q, call));
  }
}

TEST_F(Kernels, ADotProductOfLongTrainedRowsCompiles) {
  trains = true;
  for (const Pass pass : jit::sample(std::array{Pass::kBackward, Pass::kForward})) {
    jit::expect_compiles(source(s + dot(q, k, 1024), always, {.pass = pass}));
  }
}

TEST_F(Kernels, ADecayWithTimestampsCompiles) {
  trains = true;
  const Value score = to_float(to_double(s) - (load(kDoubles, q) - load(kDoubles, k)) * 0.1);
  for (const Pass pass : jit::sample(std::array{Pass::kBackward, Pass::kForward})) {
    jit::expect_compiles(source(score, earlier_time(), {.pass = pass, .head_dim = 64}));
  }
}

TEST_F(Kernels, DocumentsWithAlibiAreClean) {
  const Value mask = causal_documents();
  expect_both_passes_clean(alibi, mask);
  expect_no_spills(source(s, mask, {.pass = Pass::kClassify}));
}

TEST_F(Kernels, PackedSequencesAreClean) {
  expect_no_spills(cuda::listing_source({}, cards::kH100));
  for (const int width : jit::sample(std::array{128, 64})) {
    expect_whole_call_clean(always, {.head_dim = width, .packed = true});
  }
}

TEST_F(Kernels, Float8PagesAreClean) {
  expect_no_spills(
      source(s, always, {.packed = true, .page_size = 16, .cache_dtype = DType::kFloat8E4M3}));
}

TEST_F(Kernels, EachWayToAPageIsClean) {
  for (const int page_size : {1, 16}) {
    expect_no_spills(source(s, always, {.packed = true, .page_size = page_size}));
  }
}

}  // namespace
}  // namespace keel::attention::compiler_test
