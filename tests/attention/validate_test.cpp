#include "attention/validate.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/calls.h"

namespace keel::attention {
namespace {

constexpr Device kGpu{Device::Kind::kCuda, 1};
constexpr std::string_view kReadsCapture = "key int\nload float 0 0\nconst bool 1\nreturn 1 2";

// Validation reads no element, so every tensor can point at the same byte.
TensorView tensor(std::initializer_list<int64_t> sizes, DType dtype = DType::kFloat32) {
  static char storage = 0;
  return contiguous_view(&storage, dtype, sizes);
}

class Validate : public testing::Test {
 protected:
  Validate() {
    inputs.query = tensor({2, 6, 100, 16});
    inputs.key = tensor({2, 3, 200, 16});
    inputs.value = tensor({2, 3, 200, 8});
    outputs = {tensor({2, 6, 100, 8}), tensor({2, 6, 100}), tensor({2, 6, 100})};
    gradients = {outputs.output, outputs.lse, inputs.query, inputs.key, inputs.value};
  }

  // Without the operator's name, which every message must start with.
  std::string error() const {
    const std::string message = error_of([&] {
      const Problem problem = validate(inputs);
      validate_outputs(problem, outputs);
      validate_gradients(problem, gradients);
    });
    constexpr std::string_view kPrefix = "flex_attention: ";
    return message.starts_with(kPrefix) ? message.substr(kPrefix.size()) : "[" + message + "]";
  }

  // The error with one argument replaced.
  template <typename T>
  std::string error_with(T& argument, const std::type_identity_t<T>& value) {
    const T original = std::exchange(argument, value);
    std::string message = error();
    argument = original;
    return message;
  }

  void capture(const TensorView& view, std::string_view program = kReadsCapture) {
    captures = {view};
    inputs.modification = {program, captures};
  }

  Inputs inputs;
  Outputs outputs;
  Gradients gradients;
  std::vector<TensorView> captures;
};

TEST_F(Validate, AGoodCallGivesItsShape) {
  EXPECT_EQ(error(), "[no error]");
  const Shape shape = validate(inputs).shape;
  EXPECT_EQ((std::vector{shape.batch, shape.heads, shape.key_heads, shape.queries, shape.keys,
                         shape.head_dim, shape.value_dim}),
            (std::vector<int64_t>{2, 6, 3, 100, 200, 16, 8}));
}

TEST_F(Validate, DropoutNeedsAProbabilityAndTwoWords) {
  inputs.dropout = {0.25, tensor({2}, DType::kInt64)};
  EXPECT_EQ(validate(inputs).dropout.value_or(DropoutRule{}).threshold, 1U << 30);
  inputs.dropout = {-0.5, tensor({2}, DType::kInt64)};
  EXPECT_EQ(error(), "the dropout probability must be in [0, 1], got -0.5");
  inputs.dropout = {0.25, tensor({1}, DType::kInt64)};
  EXPECT_EQ(error(), "the dropout seed must have shape [2], got [1]");
}

TEST_F(Validate, EachTrainableCaptureNeedsAFloat32GradientOfItsShape) {
  std::vector captures{tensor({200}, DType::kBFloat16), tensor({3}, DType::kInt32)};
  std::vector<int64_t> trainable{2};
  inputs.modification = {kReadsCapture, captures, trainable};
  EXPECT_EQ(error(), "the trainable captures must be ascending numbers below 2, got [2]");
  trainable[0] = 1;
  EXPECT_EQ(error(),
            "captured tensor 1 must have a floating-point dtype to be trainable, got int32");
  trainable[0] = 0;
  EXPECT_EQ(error(), "each of the 1 trainable captures must have a gradient, got 0");
  std::vector sums{tensor({100})};
  gradients.captures = sums;
  EXPECT_EQ(error(), "the gradient of captured tensor 0 must have shape [200], got [100]");
  sums[0] = captures[0];
  EXPECT_EQ(error(), "the gradient of captured tensor 0 must have dtype float32, got bfloat16");
}

TEST_F(Validate, EveryExtentMayBeZero) {
  inputs.query = inputs.key = inputs.value = tensor({0, 0, 0, 0});
  inputs.query.data = nullptr;
  EXPECT_EQ(validate(inputs).shape.heads, 0);
}

TEST_F(Validate, RejectsAMalformedTensor) {
  EXPECT_EQ(error_with(inputs.query, tensor({6, 100, 16})),
            "query must have 4 dimensions, [batch, heads, queries, head_dim], got shape "
            "[6, 100, 16]");
  EXPECT_EQ(error_with(inputs.key.rank, 9), "key must have at most 8 dimensions, got 9");
  EXPECT_EQ(error_with(inputs.key.sizes[2], -1),
            "key must not have a negative size, got shape [2, 3, -1, 16]");
  EXPECT_EQ(error_with(inputs.key.sizes[2], int64_t{1} << 31),
            "key must have sizes below 2^31, got shape [2, 3, 2147483648, 16]");
  EXPECT_EQ(error_with(inputs.value.data, nullptr), "value must have data, got a null pointer");
}

TEST_F(Validate, RejectsMismatchedDtypesAndDevices) {
  EXPECT_EQ(error_with(inputs.query.dtype, DType::kInt32),
            "query must have a floating-point dtype, got int32");
  EXPECT_EQ(error_with(inputs.key.dtype, DType::kBFloat16),
            "key must have dtype float32, got bfloat16");
  EXPECT_EQ(error_with(inputs.value.device, kGpu), "value must be on device cpu, got cuda:1");
  inputs.query.device = {Device::Kind::kCuda, 0};
  EXPECT_EQ(error_with(inputs.key.device, kGpu), "key must be on device cuda:0, got cuda:1");
}

TEST_F(Validate, RejectsFloat8AsAnInputAndAsACapture) {
  EXPECT_EQ(error_with(inputs.query.dtype, DType::kFloat8E4M3),
            "query must not have an FP8 dtype, got float8_e4m3fn");
  EXPECT_EQ(error_with(inputs.value.dtype, DType::kFloat8E5M2),
            "value must have dtype float32, got float8_e5m2");
  capture(tensor({200}, DType::kFloat8E5M2));
  EXPECT_EQ(error(), "captured tensor 0 must not have an FP8 dtype, got float8_e5m2");
}

TEST_F(Validate, RejectsMismatchedShapes) {
  EXPECT_EQ(error_with(inputs.key.sizes[0], 1),
            "query and key must have the same batch size, got 2 and 1");
  EXPECT_EQ(error_with(inputs.key.sizes[3], 32),
            "query and key must have the same head dimension, got 16 and 32");
  EXPECT_EQ(error_with(inputs.value.sizes[0], 1),
            "key and value must have the same batch size, got 2 and 1");
  EXPECT_EQ(error_with(inputs.value.sizes[1], 6),
            "key and value must have the same number of heads, got 3 and 6");
  EXPECT_EQ(error_with(inputs.value.sizes[2], 100),
            "key and value must have the same length, got 200 and 100");
  EXPECT_EQ(error_with(inputs.query.sizes[1], 4),
            "query heads (4) must be a multiple of key heads (3)");
  inputs.key.sizes[1] = inputs.value.sizes[1] = 0;
  EXPECT_EQ(error(), "query heads (6) must be a multiple of key heads (0)");
}

TEST_F(Validate, RejectsAScaleThatIsNotFinite) {
  EXPECT_EQ(error_with(inputs.scale, std::numeric_limits<float>::infinity()),
            "scale must be finite, got inf");
}

TEST_F(Validate, RejectsBadOutputsAndGradients) {
  EXPECT_EQ(error_with(outputs.output, inputs.query),
            "the output must have shape [2, 6, 100, 8], got [2, 6, 100, 16]");
  EXPECT_EQ(error_with(outputs.lse.dtype, DType::kFloat16),
            "the LSE must have dtype float32, got float16");
  EXPECT_EQ(error_with(outputs.lse_residual.strides[2], 2),
            "the LSE's residual must be contiguous, got shape [2, 6, 100] with strides "
            "[600, 100, 2]");
  EXPECT_EQ(error_with(gradients.lse, tensor({2, 6})),
            "the LSE's gradient must have shape [2, 6, 100], got [2, 6]");
  EXPECT_EQ(error_with(gradients.key, inputs.value),
            "the key's gradient must have shape [2, 3, 200, 16], got [2, 3, 200, 8]");
}

TEST_F(Validate, OnlyTensorsThatAreReadMayBeBroadcast) {
  EXPECT_EQ(error_with(gradients.output.strides, {}), "[no error]");
  EXPECT_EQ(error_with(gradients.value.strides[0], 0),
            "the value's gradient must not be broadcast, since it is written, got shape "
            "[2, 3, 200, 8] with strides [0, 1600, 8, 1]");
}

TEST_F(Validate, ABlockMaskMustFitTheCall) {
  BlockMask& blocks =
      inputs.block_mask.emplace(BlockMask{tensor({1, 6, 2, 4}, DType::kUInt8), 64, 64});
  EXPECT_TRUE(validate(inputs).program->signature.has_block_mask);
  EXPECT_EQ(error_with(blocks.states.sizes[3], 3),
            "the block mask must have 2 x 4 blocks of size 64 x 64 for 100 queries and 200 keys, "
            "got 2 x 3; create it for these lengths");
  EXPECT_EQ(error_with(blocks.states.sizes[0], 3),
            "the block mask must have a batch size of 1 or 2, got 3");
  EXPECT_EQ(error_with(blocks.states.sizes[1], 3), "the block mask must have 1 or 6 heads, got 3");
  EXPECT_EQ(error_with(blocks.key_block, 0),
            "block sizes must be positive and below 2^31, got 64 x 0");
  EXPECT_EQ(error_with(blocks.states.dtype, DType::kBool),
            "the block mask must have dtype uint8, got bool");
  EXPECT_EQ(error_with(blocks.states.device, kGpu),
            "the block mask must be on device cpu, got cuda:1");
}

TEST_F(Validate, ACaptureMustBeOnTheQuerysDevice) {
  capture(tensor({200}));
  EXPECT_EQ(error_with(captures[0].device, kGpu),
            "captured tensor 0 must be on device cpu, got cuda:1");
}

TEST_F(Validate, ACaptureMayBeEmptyOnlyIfNothingReadsIt) {
  capture(tensor({0}), "");
  EXPECT_EQ(error(), "[no error]");
  capture(tensor({0}));
  EXPECT_EQ(error(), "captured tensor 0 must not be empty, since it is indexed, got shape [0]");
  inputs.key.sizes[2] = inputs.value.sizes[2] = 0;
  EXPECT_EQ(validate(inputs).shape.keys, 0);
}

TEST_F(Validate, IndicesAreWideOnlyForVeryLongTensors) {
  const auto index_bits = [&] { return validate(inputs).program->signature.index_bits; };
  inputs.query.sizes[2] = 10'000'000;
  EXPECT_EQ(index_bits(), 24);
  capture(tensor({int64_t{1} << 33}));
  EXPECT_EQ(index_bits(), 31);
  inputs.modification = {};
  inputs.query.sizes[2] = 1 << 24;
  EXPECT_EQ(index_bits(), 31);
}

class ValidatePacking : public testing::Test {
 protected:
  ValidatePacking() {
    inputs.query = tensor({1, 6, 100, 16});
    inputs.key = inputs.value = tensor({1, 3, 200, 16});
  }

  std::string error() const {
    return error_of([&] { validate(inputs); });
  }

  void use_pages() {
    inputs.key = inputs.value = tensor({9, 3, 48, 16});
    packing.page_table = tensor({4, 5}, DType::kInt64);
  }

  Inputs inputs;
  Packing& packing =
      inputs.packing.emplace(Packing{tensor({5}, DType::kInt32), tensor({5}, DType::kInt64)});
};

TEST_F(ValidatePacking, GivesOneBatchThatHoldsEverySequence) {
  packing.window = {int64_t{1} << 31, (int64_t{1} << 31) - 1};
  const Problem problem = validate(inputs);
  EXPECT_EQ((std::vector{problem.shape.batch, problem.sequences(), problem.shape.keys}),
            (std::vector<int64_t>{1, 4, 200}));
  EXPECT_EQ(problem.window.left, -1);
  EXPECT_EQ(problem.window.right, packing.window.right);
  EXPECT_EQ(problem.op, device::Operator::kVarlenAttention);
  EXPECT_TRUE(problem.keys.starts && !problem.keys.lengths && !problem.keys.page_table);
}

TEST_F(ValidatePacking, PagesGiveOneSequencesCapacityAndOneSourceOfLengths) {
  use_pages();
  EXPECT_EQ(validate(inputs).shape.keys, 5 * 48);
  EXPECT_TRUE(validate(inputs).keys.starts);
  packing.key_lengths = tensor({4}, DType::kInt32);
  EXPECT_FALSE(validate(inputs).keys.starts);
  EXPECT_EQ(error_of([&] { validate_gradients(validate(inputs), {}); }),
            "varlen_attn: there is no backward pass with a block_table");
}

TEST_F(ValidatePacking, IndicesAreWideForVeryManySequences) {
  packing.query_starts = tensor({1 << 24}, DType::kInt32);
  packing.key_starts = packing.query_starts;
  EXPECT_EQ(validate(inputs).program->signature.index_bits, 31);
}

TEST_F(ValidatePacking, RejectsWhatPythonCannotPass) {
  packing.window.left = -2;
  EXPECT_EQ(error(), "varlen_attn: each side of the window must be at least -1, got (-2, -1)");
  packing.key_starts.reset();
  EXPECT_EQ(error(),
            "varlen_attn: cu_seq_k must be given, unless both block_table and seqused_k are");
  inputs.block_mask.emplace();
  EXPECT_EQ(error(), "varlen_attn: packed sequences must not have a block mask");
  inputs.query.sizes[0] = inputs.key.sizes[0] = inputs.value.sizes[0] = 2;
  EXPECT_EQ(error(), "varlen_attn: packed sequences must have a batch size of 1, got 2");
}

TEST(ValidateMask, ChecksTheLengthsAndTheStates) {
  BlockMask blocks{tensor({2, 1, 2, 4}, DType::kUInt8), 64, 64};
  EXPECT_FALSE(validate_mask({}, 100, 200, blocks).program->signature.has_block_mask);
  EXPECT_EQ(error_of([&] { validate_mask({}, -1, 200, blocks); }),
            "create_block_mask: lengths must be in [0, 2^31), got -1 queries and 200 keys");
  blocks.states.strides[0] = 0;
  EXPECT_EQ(error_of([&] { validate_mask({}, 100, 200, blocks); }),
            "create_block_mask: the block mask must be contiguous, got shape [2, 1, 2, 4] with "
            "strides [0, 8, 4, 1]");
}

}  // namespace
}  // namespace keel::attention
