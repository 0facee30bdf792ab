// Compiles the mma.sync kernels with NVRTC, which needs no GPU.
#include <gtest/gtest.h>

#include <numeric>

#include <array>
#include <vector>

#include "attention/cuda/audit.h"
#include "attention/cuda/block_lists.h"
#include "attention/cuda/dense_mask.h"
#include "attention/cuda/examples.h"
#include "attention/cuda/marked_rows.h"
#include "attention/cuda/work_list.h"
#include "attention/sm80/plan.h"
#include "attention/sm80/source.h"
#include "bounds/cuda/backend.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"

namespace keel::attention::compiler_test {
namespace {

using cuda::Pass;

class AmpereKernels : public testing::Test, public KernelTracer {
 protected:
  jit::Source source(Value score, Value mask, const Call& call,
                     const runtime::DeviceInfo& card) const {
    const Problem problem = problem_for(score, mask, call);
    return call.pass == Pass::kClassify
               ? cuda::classify_source(*problem.program, {.pass = Pass::kClassify}, card)
               : sm80::program_source(*problem.program, sm80::plan_variant(problem, call.pass),
                                      card);
  }

  // The backward pass has the most to fit in, so the forward one is left to `make test-kernels`.
  void expect_each_width_compiles(DType dtype, const std::vector<int>& widths) const {
    for (const Pass pass : jit::sample(std::array{Pass::kBackward, Pass::kForward})) {
      jit::deal_to_cards(widths, [&](int width, const auto& card) {
        jit::expect_compiles(source(s, k <= q, {pass, dtype, width}, card));
      });
    }
  }

  void expect_all_compile(Value score, Value mask, const std::vector<Call>& calls) const {
    jit::spread_over_cards(calls, [&](const Call& call, const auto& card) {
      jit::expect_compiles(source(score, mask, call, card));
    });
  }

  Value alibi = s - to_float(abs(q - k)) * call(Op::kExp2, -(to_float(h) + 1));
  Value documents = causal_documents();
};

TEST_F(AmpereKernels, EachWidthCompilesOnSomeCard) {
  expect_each_width_compiles(DType::kBFloat16, {96, 32, 64, 128, 192, 256, 384, 512});
}

TEST_F(AmpereKernels, TheNarrowestAndTheWidestFloat32KernelsCompile) {
  expect_each_width_compiles(DType::kFloat32, {32, 256, 384, 512});
}

// No other test has sm_86, which has the A100's instructions and the RTX 4090's shared memory.
TEST_F(AmpereKernels, AForwardPassCompilesForTheRtx3090) {
  jit::expect_compiles(source(s, k <= q, {}, cards::kRtx3090));
}

TEST_F(AmpereKernels, FeaturesCompile) {
  const Call forward{.dtype = DType::kFloat16,
                     .head_dim = 64,
                     .block = 48,
                     .drops = true,
                     .finds_max_scores = true};
  const Call backward{.pass = Pass::kBackward,
                      .dtype = DType::kFloat16,
                      .block = 128,
                      .drops = true,
                      .deterministic = true};
  expect_all_compile(alibi, documents, {forward, {.pass = Pass::kClassify}, backward});
}

TEST_F(AmpereKernels, PackedAndPagedSequencesCompile) {
  expect_all_compile(alibi, documents,
                     {{.packed = true, .page_size = 16},
                      {.head_dim = 64, .packed = true, .cache_dtype = DType::kFloat8E4M3},
                      {.dtype = DType::kFloat32, .packed = true, .page_size = 7}});
  expect_all_compile(
      s, always,
      {{.pass = Pass::kBackward, .packed = true},
       {.pass = Pass::kBackward, .head_dim = 512, .packed = true, .deterministic = true}});
}

TEST_F(AmpereKernels, EveryKindOfTrainedLoadCompiles) {
  trains = true;
  const Value score = s * load(kFloats, h) + load(kFloats, abs(q - k)) + load(kFloats, q * k);
  const Call exact{.pass = Pass::kBackward, .head_dim = 64, .deterministic = true};
  expect_all_compile(score, always, {exact, {.pass = Pass::kBackward, .head_dim = 256}});
}

TEST_F(AmpereKernels, EveryKindOfLoopCompiles) {
  trains = true;
  const Value i = element(12);
  const Value mask = call(Op::kGreatest, Type::kInt, {i, load(kInt32s, q + i)}) <= k;
  const Value score = s * call(Op::kTanh, dot(q - k, h, 12)) + dot(q, q * k, 20);
  expect_all_compile(
      score, mask,
      {{.pass = Pass::kBackward, .dtype = DType::kFloat32, .head_dim = 64, .deterministic = true},
       {.pass = Pass::kClassify}});
}

TEST_F(AmpereKernels, EveryOperationOnDoublesCompiles) {
  const Value mask = earlier_time() & (every_operation_on_doubles() < 1);
  expect_all_compile(s, mask, {{.pass = Pass::kClassify}});
  const Value score = to_float(call(Op::kSin, call(Op::kSqrt, to_double(s) / load(kDoubles, k))));
  expect_all_compile(score, earlier_time(), {{Pass::kForward, DType::kBFloat16, 64}});
}

TEST_F(AmpereKernels, AuditsCompile) {
  const Value score = s + load(kFloats, load(kInt64s, k) / load(kInt32s, b)) + dot(q - k, h, 12);
  for (const Call& kind : {Call{.block = 48}, Call{.packed = true, .page_size = 16}}) {
    const Problem problem = problem_for(score, k <= q, kind);
    Signature signature = problem.program->signature;
    signature.suspects.resize(problem.program->hazards.size());
    std::iota(signature.suspects.begin(), signature.suspects.end(), 0);
    jit::expect_compiles(cuda::audit_source(*compile(text(score, k <= q), signature),
                                            cuda::audit_variant(problem), cards::kA100));
  }
}

TEST_F(AmpereKernels, TheSmallKernelsCompileWithoutSpills) {
  for (const runtime::DeviceInfo& card : cards::kBesidesHopper) {
    jit::expect_no_spills(cuda::copy_source(DType::kBFloat16, card));
    jit::expect_no_spills(cuda::listing_source({}, card));
    jit::expect_no_spills(cuda::round_source({}, card));
    jit::expect_no_spills(cuda::marked_rows_source({}, card));
    jit::expect_no_spills(cuda::block_lists_source({}, card));
    jit::expect_no_spills(cuda::dense_mask_source(2, card));
    jit::expect_no_spills(bounds::cuda::source({}, card));
  }
}

}  // namespace

}  // namespace keel::attention::compiler_test
