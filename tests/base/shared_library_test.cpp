#include "base/shared_library.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>

#include "base/calls.h"

namespace keel {
namespace {

TEST(SharedLibrary, OpensTheFirstNameThatLoads) {
  const auto library = SharedLibrary::open_or_fail({"/no/such.so", "libm.so.6", "libc.so.6"}, "");
  EXPECT_EQ(library.path().filename(), "libm.so.6");
}

TEST(SharedLibrary, AFailureHasTheLoadersReasonForEachName) {
  const auto open = [] { SharedLibrary::open_or_fail({"/no/one.so", "/no/two.so"}, "none found"); };
  EXPECT_THAT(error_of<std::runtime_error>(open),
              testing::MatchesRegex("torchkeel: none found:\n  /no/one.so: .*\n  /no/two.so: .*"));
}

TEST(PreferredLibrary, ComesFirstOnceItIsSet) {
  PreferredLibrary preferred;
  EXPECT_THAT(preferred.followed_by({"new", "old"}), testing::ElementsAre("new", "old"));
  preferred.set("own");
  EXPECT_THAT(preferred.followed_by({"new", "old"}), testing::ElementsAre("own", "new", "old"));
}

}  // namespace
}  // namespace keel
