#include "runtime/transfer.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "fake_driver.h"

namespace keel::runtime {
namespace {

using fake_driver::state;

class Transfers : public testing::Test {
 protected:
  void TearDown() override { state().busy = state().capturing = false; }

  int handle_ = 0;
  Stream stream_{1, &handle_};
};

TEST_F(Transfers, CopiesRunOnTheGivenStream) {
  const int source = 42;
  int on_device = 0;
  int back = 0;
  copy_to_device(&on_device, &source, sizeof(int), stream_);
  copy_to_host(&back, &on_device, sizeof(int), stream_);
  EXPECT_EQ(back, 42);
  EXPECT_EQ(state().copy_stream, &handle_);
}

TEST_F(Transfers, PinnedMemoryIsLentAgainOnlyWhenItsCopiesAreDone) {
  const uint8_t* first = PinnedBuffer(3 << 20, stream_).data();
  EXPECT_EQ(PinnedBuffer(4 << 20, stream_).data(), first);
  state().busy = true;
  EXPECT_NE(PinnedBuffer(4 << 20, stream_).data(), first);
}

TEST_F(Transfers, IdlePinnedMemoryIsBounded) {
  const int before = state().pinned_blocks;
  for (int call = 0; call < 40; ++call) {
    state().busy = true;
    const PinnedBuffer buffer(size_t{128} << 20, stream_);
  }
  EXPECT_LE(state().pinned_blocks, before + 5);
  EXPECT_EQ(state().events, state().pinned_blocks);
}

TEST_F(Transfers, ACaptureIsRefusedByName) {
  require_no_capture("decode", stream_);
  state().capturing = true;
  EXPECT_THROW(require_no_capture("decode", stream_), std::invalid_argument);
}

}  // namespace
}  // namespace keel::runtime
