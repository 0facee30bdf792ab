// Plans decoding for a made-up GPU, and compiles its kernels with NVRTC, which needs none.
#include "attention/cuda/decode.h"

#include <gtest/gtest.h>

#include "attention/compiler/tracer.h"
#include "attention/cuda/source.h"
#include "jit/full_speed.h"

namespace keel::attention::compiler_test {
namespace {

using cuda::Blocks;

class Decoding : public testing::Test, public Tracer {
 protected:
  static DecodeProblem problem(int64_t batch, int64_t keys, int64_t dim = 128) {
    DecodeProblem problem;
    problem.inputs.query.dtype = DType::kBFloat16;
    problem.shape = {batch, 32, 8, 1, keys, dim, dim};
    problem.program = compile("", {});
    return problem;
  }

  void expect_full_speed(Value score, Value mask, DType dtype, int dim, Blocks blocks) const {
    const auto program = compile(text(score, mask), signature_with(24, blocks != Blocks::kNone));
    const cuda::Variant variant{
        .pass = cuda::Pass::kDecode, .dtype = dtype, .head_dim = dim, .blocks = blocks};
    jit::expect_full_speed(cuda::decode_source(*program, variant, h100));
  }

  runtime::DeviceInfo h100{.name = "H100", .major = 9, .multiprocessors = 132};
};

TEST_F(Decoding, OneLongSequenceFillsTheGpuInOneWave) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 8192), h100).blocks, 2 * 132);
}

TEST_F(Decoding, AShortCacheOrALargeBatchIsNotSplit) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 200), h100).splits, 1);
  EXPECT_EQ(cuda::plan_decode(problem(512, 8192), h100).splits, 1);
}

TEST_F(Decoding, HeadDimensionsRoundUpToAKernel) {
  EXPECT_EQ(cuda::plan_decode(problem(1, 200, 8), h100).variant.head_dim, 64);
  EXPECT_EQ(cuda::plan_decode(problem(1, 200, 192), h100).variant.head_dim, 256);
  EXPECT_FALSE(cuda::why_not_decode(problem(1, 200, 256), h100));
  EXPECT_TRUE(cuda::why_not_decode(problem(1, 200, 264), h100));
}

TEST_F(Decoding, TheKernelsRunAtFullSpeed) {
  const Value alibi = s - to_float(q - k) * call(Op::kExp2, -(to_float(h) + 1));
  const Value documents = equal(load(kInt64s, q), load(kInt64s, k)) & (k <= q);
  expect_full_speed(s, k <= q, DType::kFloat16, 64, Blocks::kAnySize);
  expect_full_speed(alibi, documents, DType::kBFloat16, 128, Blocks::kNone);
  expect_full_speed(call(Op::kTanh, s / 50) * 50, q - k < 1024, DType::kBFloat16, 256,
                    Blocks::kNone);
  jit::expect_full_speed(cuda::merge_source(DType::kBFloat16, h100));
  jit::expect_full_speed(cuda::copy_source(DType::kBFloat16, h100));
}

}  // namespace
}  // namespace keel::attention::compiler_test
