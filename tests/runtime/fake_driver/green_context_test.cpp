#include "runtime/green_context.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/scoped_variable.h"
#include "fake_driver.h"
#include "fake_gpu.h"
#include "jit/nvrtc.h"
#include "keel/attention.h"
#include "keel/rnn.h"
#include "runtime/device_info.h"

namespace keel::runtime {
namespace {

using fake_driver::green_stream;
using fake_driver::kGreenMultiprocessors;
using fake_driver::state;

class GreenContext : public testing::Test {
 protected:
  GreenContext() {
    jit::prefer_nvrtc(KEEL_FAKE_NVRTC);
    gpu.context.stream = green_stream();
  }

  ScopedVariable no_cache{"TORCHKEEL_CACHE_DIR", "/dev/null/cache"};
  fake_driver::Gpu gpu{0};
};

TEST_F(GreenContext, OnlyItsOwnStreamsHaveFewerMultiprocessors) {
  int other_stream = 0;
  EXPECT_EQ(device_info({0, green_stream()}).multiprocessors, kGreenMultiprocessors);
  EXPECT_EQ(&device_info({0, &other_stream}), &device_info(0));
  EXPECT_EQ(&device_info({0, nullptr}), &device_info(0));
}

TEST_F(GreenContext, WhileItIsCurrentItHasTheDefaultStreamOfItsGpu) {
  const Kernel kernel = Module(0, "scale").kernel("scale");
  std::jthread([&] {
    cuCtxPushCurrent(fake_driver::green_context());
    EXPECT_EQ(device_info({0, nullptr}).multiprocessors, kGreenMultiprocessors);
    EXPECT_EQ(&device_info({1, nullptr}), &device_info(1));
    const int64_t argument = 0;
    kernel.launch({}, {0, nullptr}, &argument);
    EXPECT_TRUE(state().launched_on_green);
  }).join();
}

TEST_F(GreenContext, TheRecurrentTimeLoopFitsIt) {
  using enum DType;
  rnn::Layer layer;
  layer.precision = rnn::Precision::kTf32x3;  // The one that needs no cuBLASLt.
  layer.input = gpu.tensor(kFloat32, {2, 256, 128});
  layer.input_weight = layer.hidden_weight = gpu.tensor(kFloat32, {512, 128});
  const TensorView states = gpu.tensor(kFloat32, {2, 256, 128});
  rnn::forward(layer, {states, states, gpu.tensor(kFloat32, {2, 256, 512})}, {}, gpu.context);
  EXPECT_EQ(state().launch.blocks, kGreenMultiprocessors);
}

TEST_F(GreenContext, AttentionsDeterministicBackwardPassFitsIt) {
  const auto rows = [&] { return gpu.tensor(DType::kBFloat16, {4, 8, 200, 64}); };
  const auto sums = [&] { return gpu.tensor(DType::kFloat32, {4, 8, 200}); };
  attention::Gradients gradients{rows(), {}, rows(), rows(), rows()};
  gradients.deterministic = true;
  EXPECT_NO_THROW(attention::backward({rows(), rows(), rows(), 1, {}, {}}, {rows(), sums(), sums()},
                                      gradients, gpu.context));
}

}  // namespace
}  // namespace keel::runtime
