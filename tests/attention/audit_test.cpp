// Which calls need an audit, and which the host settles alone.
#include "attention/audit.h"

#include <gtest/gtest.h>

#include <array>
#include <string>

#include "attention/compiler/tracer.h"
#include "base/error.h"

namespace keel::attention::compiler_test {
namespace {

class Audit : public Tracer, public testing::Test {
 protected:
  // For 2 sequences, 4 heads, 100 queries and 200 keys. Each capture has `size` elements.
  bool is_needed(Value score, Value mask, int64_t size) const {
    std::array<TensorView, kCaptureCount> captures;
    for (TensorView& capture : captures) capture.sizes[0] = size;
    const std::string program = text(score, mask);
    Problem problem{.inputs = {},
                    .shape = {2, 4, 4, 100, 200, 64, 64},
                    .program = compile(program, signature_with())};
    problem.inputs.modification.program = program;
    problem.inputs.modification.captures = captures;
    return plan_audit(problem).has_value();
  }

  Value inside(Value index, int size) const { return call(Op::kInside, index, size); }
};

TEST_F(Audit, IsNotNeededWhereTheSizesKeepEachIndexInside) {
  EXPECT_FALSE(is_needed(s, k <= q, 0));
  EXPECT_FALSE(is_needed(s * load(kFloats, h), always, 4));
  EXPECT_FALSE(is_needed(s, equal(load(kInt64s, q), load(kInt64s, k)), 200));
  EXPECT_FALSE(is_needed(s + load(kFloats, q - k + 199), always, 299));
  EXPECT_FALSE(is_needed(s + load(kFloats, q - k), always, 199));
  EXPECT_FALSE(is_needed(s + load(kFloats, load(kInt32s, h) % 7), always, 7));
  EXPECT_FALSE(is_needed(s, equal(q % (k + 1), inside(h, 4)), 0));
}

TEST_F(Audit, IsNeededForValuesFromTensorsAndForGuardedOnes) {
  EXPECT_TRUE(is_needed(s + load(kFloats, load(kInt32s, k)), always, 200));
  EXPECT_TRUE(is_needed(s, equal(k % load(kInt32s, b), 0), 2));
  EXPECT_TRUE(is_needed(s + load(kFloats, k), k < 50, 50));
}

TEST_F(Audit, ThrowsForAFaultAtACorner) {
  EXPECT_THROW(is_needed(s + load(kFloats, q - k), always, 198), BadIndex);
  EXPECT_THROW(is_needed(s + load(kFloats, k), k <= q, 99), BadIndex);
  EXPECT_THROW(is_needed(s, q < inside(h, 3), 0), BadIndex);
  EXPECT_THROW(is_needed(s, equal(q % k, 0), 0), std::invalid_argument);
}

}  // namespace
}  // namespace keel::attention::compiler_test
