#include "runtime/fault_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "base/calls.h"
#include "fake_driver.h"
#include "keel/advantages.h"
#include "keel/check.h"
#include "runtime/call_stream.h"

namespace keel::runtime {
namespace {

using device::FaultKind;
using device::Operator;
using fake_driver::state;
using testing::HasSubstr;

constexpr Device kGpu{.kind = Device::Kind::kCuda, .index = 1};

// What device::report does in a kernel.
void report_length(int device, long long length) {
  const device::FaultLog log = fault_log(device, Operator::kDecode);
  *log.record = {
      length, static_cast<unsigned>(FaultKind::kLength) + 256 * static_cast<unsigned>(log.op), 0};
}

void start_call(int device) {
  const Context context;
  const CallStream stream(device, context);
}

class Faults : public testing::Test {
 protected:
  void TearDown() override { state().capturing = false; }
};

TEST_F(Faults, ADevicesRecordIsMappedOnceEvenDuringACapture) {
  state().capturing = true;
  const device::FaultLog first = fault_log(0, Operator::kDecode);
  const device::FaultLog other = fault_log(1, Operator::kDecode);
  const device::FaultLog again = fault_log(0, Operator::kCacheAppend);
  EXPECT_EQ(again.record, first.record);
  EXPECT_EQ(again.op, Operator::kCacheAppend);
  EXPECT_NE(other.record, first.record);
  EXPECT_EQ(first.record->code, 0);
  EXPECT_EQ(state().mapped_blocks, 2);
  EXPECT_THROW(fault_log(2, Operator::kDecode), std::invalid_argument);
}

TEST_F(Faults, TheNextCallOnThatDeviceThrowsOnce) {
  report_length(1, -(1LL << 40));
  start_call(0);
  EXPECT_EQ(error_of([] { start_call(1); }),
            "decode: a length must be from 0 to the number of keys that its sequence has room for, "
            "got -1099511627776. An earlier call on cuda:1 caused this error, and its results are "
            "not valid");
  start_call(1);
}

TEST_F(Faults, OtherFamiliesThrowBeforeTheyQueueAnything) {
  float number = 0;
  const TensorView floats{.data = &number, .device = kGpu, .rank = 1, .sizes = {1}};
  TensorView flags = floats;
  flags.dtype = DType::kBool;
  const int launches = state().launches;

  report_length(1, 100);
  const auto estimate = [&] {
    rnn::gae({floats, floats, floats, flags, flags, 0}, {}, {}, {floats, floats}, {});
  };
  EXPECT_THAT(error_of(estimate), HasSubstr("got 100. An earlier call"));
  EXPECT_EQ(state().launches, launches);
}

TEST_F(Faults, OneOfManyThreadsGetsTheFault) {
  report_length(1, 100);
  std::atomic<int> errors = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      try {
        start_call(1);
      } catch (const std::invalid_argument&) {
        ++errors;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(errors, 1);
}

TEST_F(Faults, AThreadThatWorksAheadLeavesTheFaultOnRecord) {
  report_length(1, 100);
  std::jthread([] {
    leave_faults_to_other_threads();
    EXPECT_NO_THROW(start_call(1));
  }).join();
  EXPECT_THAT(error_of([] { start_call(1); }), HasSubstr("got 100. An earlier call"));
}

TEST_F(Faults, CheckWaitsForTheDeviceAndACallDoesNot) {
  fault_log(1, Operator::kDecode);
  state().queued_work = [] { report_length(1, 100); };
  start_call(1);
  keel::check(Device{});
  EXPECT_THAT(error_of([] { keel::check(kGpu); }), HasSubstr("got 100. An earlier call"));
  keel::check(kGpu);
}

TEST_F(Faults, CheckCreatesNoContext) {
  const auto contexts = std::exchange(state().has_context, {});
  const int pushes = state().context_pushes;
  keel::check(kGpu);
  EXPECT_EQ(state().context_pushes, pushes);
  EXPECT_FALSE(state().has_context[1]);
  state().has_context = contexts;
}

TEST_F(Faults, CheckRefusesACaptureWithoutSpoilingIt) {
  fault_log(1, Operator::kDecode);
  state().capturing = true;
  EXPECT_THAT(error_of([] { keel::check(kGpu); }), HasSubstr("check: cannot be captured"));
}

}  // namespace
}  // namespace keel::runtime
