// Compiles the mma.sync kernels with NVRTC, which needs no GPU.
#include <gtest/gtest.h>

#include <vector>

#include "attention/cuda/block_lists.h"
#include "attention/cuda/examples.h"
#include "attention/sm80/source.h"
#include "jit/every_card.h"
#include "jit/full_speed.h"

namespace keel::attention::compiler_test {
namespace {

using cuda::Blocks;
using cuda::Pass;
using cuda::Variant;

class AmpereKernels : public testing::Test, public KernelTracer {
 protected:
  jit::Source source(Value score, Value mask, Variant variant,
                     const runtime::DeviceInfo& card) const {
    const auto program = program_for(score, mask, variant);
    variant.keeps_score =
        variant.dtype != DType::kFloat32 && program->graph[program->score].op == Op::kScore;
    return variant.pass == Pass::kClassify ? cuda::classify_source(*program, variant, card)
                                           : sm80::program_source(*program, variant, card);
  }

  static std::vector<Variant> both_passes(DType dtype, const std::vector<int>& widths) {
    std::vector<Variant> variants;
    for (const Pass pass : {Pass::kBackward, Pass::kForward}) {
      for (const int width : widths) variants.push_back({pass, dtype, width});
    }
    return variants;
  }

  void expect_all_compile(Value score, Value mask, const std::vector<Variant>& variants) const {
    jit::spread_over_cards(variants, [&](const Variant& variant, const auto& card) {
      jit::expect_compiles(source(score, mask, variant, card));
    });
  }

  Value alibi = s - to_float(abs(q - k)) * call(Op::kExp2, -(to_float(h) + 1));
  Value documents = causal_documents();
};

TEST_F(AmpereKernels, EachWidthCompilesForEveryCard) {
  expect_all_compile(s, k <= q, both_passes(DType::kBFloat16, {64, 128, 256}));
}

TEST_F(AmpereKernels, Float32CompilesForEveryCard) {
  expect_all_compile(s, k <= q, both_passes(DType::kFloat32, {32, 256}));
}

TEST_F(AmpereKernels, EveryFeatureCompilesForEveryCard) {
  const Variant forward{.dtype = DType::kFloat16,
                        .head_dim = 64,
                        .blocks = Blocks::kAnySize,
                        .drops = true,
                        .finds_max_scores = true};
  const Variant backward{.pass = Pass::kBackward,
                         .dtype = DType::kFloat16,
                         .head_dim = 128,
                         .blocks = Blocks::kWholeTiles,
                         .drops = true,
                         .takes_turns = true};
  expect_all_compile(alibi, documents, {forward, {.pass = Pass::kClassify}, backward});
}

TEST_F(AmpereKernels, EveryKindOfTrainedLoadCompiles) {
  trains = true;
  const Value score = s * load(kFloats, h) + load(kFloats, abs(q - k)) + load(kFloats, q * k);
  const Variant exact{
      .pass = Pass::kBackward, .head_dim = 64, .takes_turns = true, .sums_exactly = true};
  expect_all_compile(score, always, {exact, {.pass = Pass::kBackward, .head_dim = 256}});
}

TEST_F(AmpereKernels, TheSmallKernelsCompileForEveryCard) {
  for (const runtime::DeviceInfo& card : cards::kBesidesHopper) {
    jit::expect_full_speed(cuda::copy_source(DType::kBFloat16, card));
    jit::expect_full_speed(cuda::round_source({}, card));
    jit::expect_full_speed(cuda::block_lists_source({}, card));
  }
}

}  // namespace

}  // namespace keel::attention::compiler_test
