// Plans decoding for a made-up GPU, and compiles its kernels with NVRTC, which needs none.
#include "attention/cuda/decode.h"

#include <gtest/gtest.h>

#include <array>

#include "attention/cuda/examples.h"
#include "attention/cuda/source.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"

namespace keel::attention::compiler_test {
namespace {

using cuda::Pass;

class Decoding : public testing::Test, public KernelTracer {
 protected:
  static DecodeProblem problem(int64_t batch, int64_t keys, int64_t dim = 128) {
    return {plain_problem({batch, 32, 8, 1, keys, dim, dim})};
  }

  jit::Source source(Value score, Value mask, const Call& call,
                     const runtime::DeviceInfo& card) const {
    const DecodeProblem decoded{problem_for(score, mask, call)};
    return cuda::decode_source(*decoded.program, cuda::plan_decode(decoded, card).variant, card);
  }

  const runtime::DeviceInfo& h100 = cards::kH100;
  Value alibi = s - to_float(q - k) * call(Op::kExp2, -(to_float(h) + 1));
  Value documents = causal_documents();
};

TEST_F(Decoding, OneLongSequenceFillsTheGpuInOneWave) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 8192), h100).launch.blocks, 2 * 132);
}

TEST_F(Decoding, AShortCacheOrALargeBatchIsNotSplit) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 200), h100).splits, 1);
  EXPECT_EQ(cuda::plan_decode(problem(512, 8192), h100).splits, 1);
}

TEST_F(Decoding, LongCachesTakeTheSplitsThatBestFillTheirWaves) {
  EXPECT_EQ(cuda::plan_decode(problem(32, 8192), h100).splits, 4);
  EXPECT_EQ(cuda::plan_decode(problem(38, 4096), h100).splits, 2);
  DecodeProblem narrow = problem(32, 8192);
  narrow.inputs.key.dtype = narrow.inputs.value.dtype = DType::kFloat8E4M3;
  EXPECT_EQ(cuda::plan_decode(narrow, h100).splits, 3);
}

TEST_F(Decoding, HeadDimensionsRoundUpToAKernel) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 200, 8), h100).variant.operands.qk_width, 64);
  EXPECT_EQ(cuda::plan_decode(problem(1, 200, 192), h100).variant.operands.qk_width, 192);
  EXPECT_FALSE(cuda::why_not_decode(problem(1, 200, 512), h100));
  EXPECT_TRUE(cuda::why_not_decode(problem(1, 200, 520), h100));
}

TEST_F(Decoding, AmpereAdaAndBlackwellHaveRoomForTheRings) {
  for (const runtime::DeviceInfo& card : cards::kBesidesHopper) {
    for (const int dim : {64, 128, 192, 256, 512}) {
      EXPECT_LE(cuda::plan_decode(problem(1, 200, dim), card).launch.shared_bytes,
                card.shared_bytes_per_block);
    }
  }
}

TEST_F(Decoding, Float32AndOddDimensionsTakeThePlainKernel) {
  DecodeProblem wide = problem(1, 200);
  wide.inputs.query.dtype = DType::kFloat32;
  for (const DecodeProblem& plain : {wide, problem(1, 200, 20)}) {
    EXPECT_FALSE(cuda::why_not_decode(plain, h100));
    const cuda::DecodePlan plan = cuda::plan_decode(plain, h100);
    EXPECT_EQ(plan.variant.pass, Pass::kPlainDecode);
    EXPECT_EQ(plan.launch.blocks * plan.launch.threads, 32 * 32);  // A warp for each head.
  }
}

TEST_F(Decoding, OnlyPackedSequencesWithACacheAreLeftToIt) {
  Problem packed = plain_problem({1, 32, 8, 4096, 4096, 128, 128});
  EXPECT_EQ(cuda::most_decoded_queries(packed), 0);
  pack(packed, 32);
  EXPECT_EQ(cuda::most_decoded_queries(packed), 0);
  page(packed, 16);
  EXPECT_EQ(cuda::most_decoded_queries(packed), 8);
  packed.shape.key_heads = 1;
  EXPECT_EQ(cuda::most_decoded_queries(packed), 2);
  packed.dropout.emplace();
  EXPECT_EQ(cuda::most_decoded_queries(packed), 0);
}

TEST_F(Decoding, TheKernelsSpillNothing) {
  jit::expect_no_spills(
      source(s, k <= q, {.dtype = DType::kFloat16, .head_dim = 64, .block = 48}, h100));
  jit::expect_no_spills(source(alibi, documents, {.packed = true, .page_size = 16}, h100));
  jit::expect_no_spills(
      source(call(Op::kTanh, s / 50) * 50, q - k < 1024, {.head_dim = 256}, h100));
  jit::expect_no_spills(cuda::merge_source(DType::kBFloat16, h100));
}

TEST_F(Decoding, OnlyValuesInsideTheKeysTakeTheLatentKernel) {
  DecodeProblem latent{
      problem_for(alibi, documents, {.head_dim = 576, .value_dim = 512, .page_size = 64})};
  Inputs& inputs = latent.inputs;
  inputs.key.data = inputs.value.data = &latent;
  EXPECT_EQ(cuda::plan_decode(latent, h100).variant.pass, cuda::Pass::kDecode);
  inputs.value.strides = inputs.key.strides;
  const cuda::Variant variant = cuda::plan_decode(latent, h100).variant;
  EXPECT_EQ(variant.pass, cuda::Pass::kLatentDecode);
  jit::expect_no_spills(cuda::decode_source(*latent.program, variant, h100));

  const cuda::DecodePlan older = cuda::plan_decode(latent, cards::kRtx3090);
  EXPECT_EQ(older.variant.pass, cuda::Pass::kDecode);
  EXPECT_LE(older.launch.shared_bytes, cards::kRtx3090.shared_bytes_per_block);
}

TEST_F(Decoding, Float8Compiles) {
  jit::expect_no_spills(source(s, always, {.cache_dtype = DType::kFloat8E4M3}, cards::kH100));
  const auto calls =
      std::to_array<Call>({{.head_dim = 64, .value_dim = 256, .cache_dtype = DType::kFloat8E4M3},
                           {.head_dim = 72, .cache_dtype = DType::kFloat8E5M2}});
  jit::spread_over_cards(calls, [&](const Call& call, const auto& card) {
    jit::expect_compiles(source(s, always, call, card));
  });
}

TEST_F(Decoding, TheKernelsCompileForOtherCards) {
  const auto calls = std::to_array<Call>({{.head_dim = 512, .page_size = 16},
                                          {.dtype = DType::kFloat16, .head_dim = 128},
                                          {.dtype = DType::kFloat32, .head_dim = 256, .block = 48},
                                          {.head_dim = 60}});
  jit::spread_over_cards(calls, [&](const Call& call, const auto& card) {
    jit::expect_compiles(source(alibi, documents, call, card));
    jit::expect_compiles(cuda::merge_source(call.dtype, card));
  });
}

}  // namespace
}  // namespace keel::attention::compiler_test
