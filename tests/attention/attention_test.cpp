#include "keel/attention.h"

#include <gtest/gtest.h>

#include <array>
#include <string>

#include "base/calls.h"

namespace keel::attention {
namespace {

// One query and one key, of one element each.
class Dispatch : public testing::Test {
 protected:
  Dispatch() {
    inputs.query = inputs.key = inputs.value = view(&input, 4);
    outputs = {view(&results[0], 4), view(&results[1], 3), view(&results[2], 3)};
  }

  static TensorView view(float* data, int rank) {
    return {
        .data = data, .device = {}, .rank = rank, .sizes = {1, 1, 1, 1}, .strides = {1, 1, 1, 1}};
  }

  std::string forward_error() const {
    return error_of([&] { forward(inputs, outputs, {}); });
  }

  float input = 3;
  std::array<float, 3> results{};
  Inputs inputs;
  Outputs outputs;
};

TEST_F(Dispatch, CpuTensorsReachTheCpuBackEnd) {
  inputs.modification.program = "score float\nadd float 0 0\nconst bool 1\nreturn 1 2";
  forward(inputs, outputs, {});
  EXPECT_FLOAT_EQ(results[0], 3);
  EXPECT_FLOAT_EQ(results[1], 18);

  const Explanation explanation = explain(inputs);
  EXPECT_TRUE(explanation.backend.starts_with("cpu/")) << explanation.backend;
  EXPECT_EQ(explanation.program, "score = s + s\nslope = 2\nkeep = true");
}

TEST_F(Dispatch, ABackEndThatDeclinesSaysWhy) {
  for (TensorView* tensor : {&inputs.query, &inputs.key, &inputs.value, &outputs.output}) {
    tensor->dtype = DType::kFloat64;
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "back end cannot run this call", forward_error());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "float64", forward_error());
}

TEST_F(Dispatch, OutputsAreCheckedBeforeAnythingIsWritten) {
  outputs.lse.rank = 2;
  EXPECT_EQ(forward_error(), "flex_attention: the LSE must have shape [1, 1, 1], got [1, 1]");
  EXPECT_EQ(results[0], 0);
}

#if !KEEL_WITH_CUDA
TEST_F(Dispatch, ABuildForTheCpuRejectsGpuTensors) {
  for (TensorView* tensor : {&inputs.query, &inputs.key, &inputs.value, &outputs.output,
                             &outputs.lse, &outputs.lse_residual}) {
    tensor->device.kind = Device::Kind::kCuda;
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "built without CUDA", forward_error());
}
#endif

}  // namespace
}  // namespace keel::attention
