// Keeps every test in the binary out of the user's kernel cache, unless TORCHKEEL_CACHE_DIR is set.
#include <gtest/gtest.h>

#include <cstdlib>

#include "base/temporary_folder.h"

namespace keel::jit {
namespace {

class PrivateCache : public testing::Environment {
  void SetUp() override { setenv("TORCHKEEL_CACHE_DIR", folder_.path().c_str(), /*replace=*/0); }

  TemporaryFolder folder_;
};

[[maybe_unused]] const auto* const kRegistered =
    testing::AddGlobalTestEnvironment(new PrivateCache);

}  // namespace
}  // namespace keel::jit
