#include "runtime/launch.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <thread>

#include "fake_driver.h"
#include "runtime/device_info.h"
#include "runtime/driver.h"

namespace keel::runtime {
namespace {

using fake_driver::current_device;
using fake_driver::state;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr unsigned kMostDynamicBytes = fake_driver::kSharedBytes - fake_driver::kStaticSharedBytes;

class Launching : public testing::Test {
 protected:
  Launching() { state() = {}; }

  static Kernel load(int device) { return Module(device, "scale").kernel("scale"); }

  int64_t argument = 42;
  int stream = 0;  // Only its address matters.
};

TEST_F(Launching, DeviceInfoIsQueriedOncePerDevice) {
  EXPECT_THAT(device_info(1),
              FieldsAre("Fake GPU 1", 9, 0, 133, fake_driver::kSharedBytes, 50 << 20, 0));
  EXPECT_EQ(device_info(0).multiprocessors, 132);
  const int queries = state().attribute_queries;
  EXPECT_EQ(&device_info(1), &device_info(1));
  EXPECT_EQ(state().attribute_queries, queries);
}

TEST_F(Launching, MissingDeviceIsAClearError) {
  EXPECT_THAT([] { device_info(2); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("in [0, 2), got 2")));
  EXPECT_THAT([] { load(-1); }, ThrowsMessage<std::invalid_argument>(HasSubstr("got -1")));
}

TEST_F(Launching, PassesShapeStreamAndArgumentWithAllSharedMemory) {
  load(0).launch({3, 384, kMostDynamicBytes}, {0, &stream}, &argument);
  EXPECT_THAT(state().launch, FieldsAre("scale", 3, 384, kMostDynamicBytes, &stream, 42));
}

TEST_F(Launching, WorksOnAThreadWithNoContextAndLeavesItSo) {
  const Kernel kernel = load(1);
  std::jthread([&] {
    kernel.launch({}, {1, nullptr}, &argument);
    EXPECT_EQ(current_device(), -1);
  }).join();
  EXPECT_EQ(state().launch.argument, 42);
}

TEST_F(Launching, RestoresAnotherDevicesContext) {
  const ContextScope other(0);
  load(1).launch({}, {1, nullptr}, &argument);
  EXPECT_EQ(state().launch.argument, 42);
  EXPECT_EQ(current_device(), 0);
}

TEST_F(Launching, DoesNotSwitchWhenTheContextIsCurrent) {
  const ContextScope same(0);
  load(0).launch({}, {}, &argument);
  EXPECT_EQ(state().context_pushes, 1);
}

TEST_F(Launching, LoadsDuringCaptureAndRestoresTheMode) {
  state().capturing = true;
  load(0).launch({}, {0, &stream}, &argument);
  EXPECT_EQ(state().launch.stream, &stream);
  auto mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  cuThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST_F(Launching, FailureNamesTheKernelTheShapeAndTheReason) {
  EXPECT_THAT([&] { load(0).launch({2, 128, kMostDynamicBytes + 1}, {}, &argument); },
              ThrowsMessage<std::runtime_error>(HasSubstr(
                  "could not launch scale on cuda:0 with 2 blocks, 128 threads and 231425 "
                  "bytes of shared memory: invalid argument (CUDA_ERROR_INVALID_VALUE)")));
  EXPECT_EQ(current_device(), -1);
}

TEST_F(Launching, ErrorThatTheDriverCannotNameGivesItsNumber) {
  EXPECT_THAT([] { Module(0, "scale").kernel("shift"); },
              ThrowsMessage<std::runtime_error>(
                  HasSubstr("could not load the kernel shift: CUDA error 500")));
}

TEST_F(Launching, KernelThatDidNotFitLoadsLaterAndTheOthersStay) {
  const Module module(0, "# A source with any kernels.");
  const Kernel first = module.kernel("first");
  for (const int room : {0, 1, 1}) {
    state().loads_left = room;
    EXPECT_THAT([&] { module.kernel("second"); },
                ThrowsMessage<std::runtime_error>(HasSubstr("out of memory")));
  }
  state().loads_left.reset();
  module.kernel("second").launch({}, {}, &argument);
  first.launch({}, {}, &argument);
  EXPECT_EQ(state().launches, 2);
  EXPECT_EQ(state().unused_modules, 0);
}

TEST_F(Launching, FillSetsExactlyItsBytesOnTheStream) {
  std::array<char, 4> bytes{1, 2, 3, 4};
  fill_bytes(&bytes[1], 9, 2, {0, &stream});
  EXPECT_THAT(bytes, ElementsAre(1, 9, 9, 4));
  EXPECT_EQ(state().memset_stream, &stream);
}

}  // namespace
}  // namespace keel::runtime
