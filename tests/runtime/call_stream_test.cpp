#include "runtime/call_stream.h"

#include <gtest/gtest.h>

#include "base/calls.h"

namespace keel::runtime {
namespace {

TEST(CallStream, AContextWithNoAllocatorIsAnErrorOnlyWhenMemoryIsNeeded) {
  const Context context;
  const CallStream stream(0, context);
  EXPECT_EQ(stream.allocate(0), nullptr);
  EXPECT_EQ(error_of([&] { stream.allocate(1); }),
            "torchkeel: a call on a GPU needs Context::allocate");
}

}  // namespace
}  // namespace keel::runtime
