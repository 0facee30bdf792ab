#include "base/out_of_memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

namespace keel {
namespace {

void expect_message(const char* cause, const std::string& message) {
  EXPECT_THAT([&] { fail_to_allocate("8 bytes", cause); },
              testing::ThrowsMessage<std::runtime_error>(message));
}

TEST(FailedAllocation, IsOutOfMemoryIfTheAllocatorSaysSoOrSaysNothing) {
  const std::string start = "torchkeel: out of memory: could not allocate 8 bytes";
  expect_message("", start);
  for (const char* cause : {"CUDA out of memory.", "DefaultCPUAllocator: can't allocate memory"}) {
    expect_message(cause, start + ": " + cause);
  }
}

TEST(FailedAllocation, KeepsAnyOtherCause) {
  expect_message("an illegal memory access",
                 "torchkeel: could not allocate 8 bytes: an illegal memory access");
}

}  // namespace
}  // namespace keel
