// Loops over the elements of a row.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>

#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Loops : public testing::Test, public Tracer {};

TEST_F(Loops, ATrainedRowHasOneLoadForAllItsElements) {
  Signature signature = signature_with();
  signature.captures[kFloats].trainable = true;
  const Program program = compiled(s + call(Op::kTanh, dot(q, k, 1024)), signature);
  ASSERT_EQ(program.trainable_loads.size(), 2);
  EXPECT_EQ(program.trainable_loads[0].axis(), Axis::kQuery);
  EXPECT_EQ(program.trainable_loads[1].axis(), Axis::kKey);
  for (const TrainableLoad& load : program.trainable_loads) {
    EXPECT_EQ(load.elements, 1024);
    EXPECT_FALSE(program.graph.is_in_loop(load.slope));
    EXPECT_EQ(program.graph[load.element_slope].op, Op::kLoad);
  }
}

TEST_F(Loops, TheRangeOfASumCoversEveryPartialSum) {
  const Value i = element(100);
  const Program program = compiled(to_float(call(Op::kSum, Type::kInt, {i, i + 1})));
  const NodeId sum = program.graph[program.score].operands.at(0);
  EXPECT_EQ(program.ranges[sum], (IntRange{1, 100 * 100}));
}

TEST_F(Loops, AnElementCannotLeaveItsLoop) {
  EXPECT_THAT([&] { compiled(to_float(element(4))); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("must not be an element of a row")));
}

TEST_F(Loops, RowsOfTwoLengthsCannotMeet) {
  EXPECT_THAT([&] { compiled(to_float(element(4) + element(5))); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("rows must have one length")));
}

}  // namespace
}  // namespace keel::attention::compiler_test
