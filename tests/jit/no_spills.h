// Checks on ptxas's report, for the tests of each family's kernels.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "jit/compile.h"

namespace keel::jit {

// ptxas reports ignored setmaxnreg and serialised wgmma as a "Potential Performance Loss".
inline void expect_no_spills(const Source& source) {
  using testing::ContainsRegex;
  using testing::HasSubstr;
  using testing::Not;
  const std::string log = compile(source).log;
  EXPECT_THAT(log, HasSubstr(" 0 bytes spill stores")) << source.text;
  EXPECT_THAT(log, Not(ContainsRegex("warning|C75[0-9][0-9]|Performance Loss"))) << source.text;
  EXPECT_THAT(log, Not(ContainsRegex("[1-9][0-9]* bytes spill"))) << source.text;
}

}  // namespace keel::jit
