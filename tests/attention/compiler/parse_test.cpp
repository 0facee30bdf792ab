#include "attention/compiler/parse.h"

#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/calls.h"
#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

std::string error_of(const std::string& text) {
  return keel::error_of([&] { parse(text, signature_with().captures); });
}

TEST(Parse, EveryOperationIsFoundByItsName) {
  for (int number = 0; number <= static_cast<int>(Op::kDetach); ++number) {
    const auto op = static_cast<Op>(number);
    EXPECT_EQ(op_named(name_of(op)), op);
  }
  EXPECT_EQ(name_of(Op::kFloorDiv), "floor_div");
  EXPECT_EQ(name_of(Op::kRoundToBFloat16), "round_to_bfloat16");
}

TEST(Parse, ReadsSpecialAndExtremeConstants) {
  const Source source = parse(
      "const float -inf\nconst float nan\nconst float 1e+300\nconst float 1e-05\n"
      "const int -9223372036854775808\nconst bool 1\nreturn 0 5\n",
      {});
  EXPECT_EQ(source.nodes[0].real, -kInf);
  EXPECT_TRUE(std::isnan(source.nodes[1].real));
  EXPECT_EQ(source.nodes[2].real, kInf);
  EXPECT_EQ(source.nodes[3].real, 1e-5F);
  EXPECT_EQ(source.nodes[4].integer, kIntMin);
}

TEST(Parse, AnErrorQuotesItsLine) {
  EXPECT_EQ(error_of("score float\nfrobnicate float 0\nreturn 0 0"),
            "flex_attention: line 2 of the program, 'frobnicate float 0': there is no operation "
            "'frobnicate'");
}

TEST(Parse, RejectsEachKindOfBadNode) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"add", "expected an operation and a type"},
      {"distance int", "there is no operation 'distance'"},
      {"lower int", "there is no operation 'lower'"},
      {"add half 0 0", "the type must be bool, int, float or double, got 'half'"},
      {"round_to_float16 double 0", "'round_to_float16' cannot have type double"},
      {"element int 1", "a row must have at least 2 elements, got 1"},
      {"sum float 1 0", "node 1 must be an element"},
      {"exp int 1", "'exp' cannot have type int"},
      {"and float 0 0", "'and' cannot have type float"},
      {"add bool 2 2", "'add' cannot have type bool"},
      {"key int 0", "'key' takes 0 arguments, got 1"},
      {"add int 1", "'add' takes 2 arguments, got 1"},
      {"add int 1 3", "node 3 is not defined yet"},
      {"add int 1 -1", "node -1 is not defined yet"},
      {"add int 1 0", "node 0 must have type int, got float"},
      {"less bool 0 1", "node 1 must have type float, got int"},
      {"equal bool 2 2", "'equal' compares ints or floats, got a bool"},
      {"select int 1 1 1", "node 1 must have type bool, got int"},
      {"const int 1.5", "expected a 64-bit integer, got '1.5'"},
      {"const int 9223372036854775808", "expected a 64-bit integer"},
      {"const float one", "expected a float, got 'one'"},
      {"const bool 2", "a bool must be 0 or 1, got 2"},
      {"load int", "'load' needs a capture's number"},
      {"load int 5 1", "there are 5 captures, got capture 5"},
      {"load int 0 1 1", "capture 0 has 1 dimensions, got 2 indices"},
      {"load int 0 0", "node 0 must have type int, got float"},
      {"load float 0 1", "capture 0 is int32, so a load must have type int, got float"},
      {"size int 0 1", "capture 0 has 1 dimensions, got dimension 1"},
      {"return 0 2", "'return' must be the last line"},
  };
  for (const auto& [line, message] : cases) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, message,
                        error_of("score float\nquery int\nconst bool 1\n" + line + "\nreturn 0 2"));
  }
}

TEST(Parse, RejectsABadLastLine) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "must be 'return SCORE MASK'", error_of("score float"));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "node 0 must have type bool",
                      error_of("score float\nreturn 0 0"));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "the mask must not depend on the score",
                      error_of("score float\nless bool 0 0\nreturn 0 1"));
}

}  // namespace
}  // namespace keel::attention::compiler_test
