// Which calls run in 8 bits, and that their kernels compile without spills.
#include "attention/sm90/eight_bit.h"

#include <gtest/gtest.h>

#include <array>

#include "attention/cuda/examples.h"
#include "attention/sm90/source.h"
#include "jit/cards.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"

namespace keel::attention::compiler_test {
namespace {

class EightBits : public testing::Test, public KernelTracer {
 protected:
  Problem permitting(const Call& call, Value score, Value mask) const {
    Problem problem = problem_for(score, mask, call);
    problem.inputs.eight_bit = true;
    return problem;
  }

  static cuda::Variant variant_of(const Problem& problem) {
    return sm90::plan_forward(problem, cards::kH100).variant;
  }

  void expect_clean(const Call& call, Value score, Value mask) const {
    const Problem problem = permitting(call, score, mask);
    const cuda::Variant variant = variant_of(problem);
    ASSERT_TRUE(variant.eight_bit);
    jit::expect_no_spills(sm90::program_source(*problem.program, variant, cards::kH100));
    jit::expect_no_spills(sm90::key_quantizing_source(variant, cards::kH100));
    jit::expect_no_spills(sm90::value_quantizing_source(variant, cards::kH100));
  }
};

TEST_F(EightBits, OnlyCallsThatPermitThemAndSuitThemUseThem) {
  EXPECT_FALSE(variant_of(problem_for(s, always, {})).eight_bit);
  for (const Call& call :
       std::to_array<Call>({{.head_dim = 320, .value_dim = 128},
                            {.head_dim = 192},
                            {.packed = true, .page_size = 16},
                            {.drops = true},
                            {.packed = true, .cache_dtype = DType::kFloat8E4M3}})) {
    EXPECT_FALSE(variant_of(permitting(call, s, always)).eight_bit);
  }
}

TEST_F(EightBits, ManyShortSequencesDoNotEachTakeATile) {
  Problem problem = permitting({}, s, always);
  pack(problem, 128);
  EXPECT_TRUE(variant_of(problem).eight_bit);
  pack(problem, 129);
  EXPECT_FALSE(variant_of(problem).eight_bit);
}

TEST_F(EightBits, WidthsAreWholeProducts) {
  const cuda::Variant variant =
      variant_of(permitting({.head_dim = 72, .value_dim = 80}, s, always));
  EXPECT_EQ(variant.operands.qk_width, 96);
  EXPECT_EQ(variant.operands.value_width, 96);
  EXPECT_LT(variant.alternative, 0);
}

TEST_F(EightBits, KernelsAreClean) {
  expect_clean({}, s, always);
  const auto calls = std::to_array<Call>({{.packed = true},
                                          {.dtype = DType::kFloat16, .head_dim = 64},
                                          {.head_dim = 96},
                                          {.block = 48}});
  for (const Call& call : jit::sample(calls)) {
    expect_clean(call, s - to_float(abs(q - k) * h), causal_documents());
  }
}

}  // namespace
}  // namespace keel::attention::compiler_test
