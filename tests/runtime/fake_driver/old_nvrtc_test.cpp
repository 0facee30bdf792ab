// Cards that are newer than the NVRTC that came with torch.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "base/calls.h"
#include "base/scoped_variable.h"
#include "jit/compile.h"
#include "jit/nvrtc.h"

namespace keel::jit {
namespace {

std::string target_of(const std::string& architecture) {
  const ScopedVariable no_cache("TORCHKEEL_CACHE_DIR", "/dev/null/cache");
  prefer_nvrtc(KEEL_FAKE_NVRTC);
  return compile({.name = "probe", .text = "", .architecture = architecture}).log;
}

TEST(OldNvrtc, CompilesForTheFirstOfACardsFamily) {
  EXPECT_EQ(target_of("sm_103"), "sm_100");
  EXPECT_EQ(target_of("sm_121"), "sm_120");
}

TEST(OldNvrtc, CompilesForACardThatItKnows) {
  for (const char* known : {"sm_89", "sm_90a", "sm_101"}) EXPECT_EQ(target_of(known), known);
}

TEST(OldNvrtc, RefusesAnotherFamilyAndACardsOwnInstructions) {
  for (const std::string unknown : {"sm_110", "sm_103a"}) {
    EXPECT_THAT(
        error_of<std::runtime_error>([&] { target_of(unknown); }),
        testing::HasSubstr("NVRTC 12.8 cannot compile probe for this GPU, which is " + unknown));
  }
}

}  // namespace
}  // namespace keel::jit
