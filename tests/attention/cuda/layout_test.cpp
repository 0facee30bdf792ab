#include "attention/cuda/layout.h"

#include <gtest/gtest.h>

#include "attention/compiler/tracer.h"
#include "attention/cuda/variant.h"

namespace keel::attention::compiler_test {
namespace {

class TableChoice : public testing::Test, public Tracer {
 protected:
  cuda::Layout layout_of(Value value) const {
    return cuda::lay_out_for_tiles(compiled(value), cuda::kWindowBytes);
  }

  std::vector<cuda::Table> of_values(Value value) const { return layout_of(value).value_tables; }
};

TEST_F(TableChoice, CheapValuesAreComputedInPlace) {
  EXPECT_TRUE(of_values(s + to_float(abs(q - k))).empty());
  EXPECT_FALSE(layout_of(k <= q).has_tables());
}

TEST_F(TableChoice, ACostlyFunctionOfTheDistanceIsOneTableForAllHeads) {
  const auto tables = of_values(s + call(Op::kSin, to_float(q - k) * 0.1) * 0.1);
  ASSERT_EQ(tables.size(), 1);
  EXPECT_EQ(tables[0].axis, Axis::kDistance);
  EXPECT_FALSE(tables[0].per_batch || tables[0].per_head);
}

TEST_F(TableChoice, AlibiHasATableForEachHead) {
  const auto tables = of_values(s - to_float(abs(q - k)) * load(kFloats, h));
  ASSERT_EQ(tables.size(), 1);
  EXPECT_TRUE(tables[0].per_head);
  EXPECT_FALSE(tables[0].per_batch);
}

TEST_F(TableChoice, DocumentIdsAreTabulatedAndBoundedOnBothAxes) {
  const auto layout = layout_of(equal(load(kInt64s, q), load(kInt64s, k)));
  for (const auto& tables : {layout.value_tables, layout.bound_tables}) {
    ASSERT_EQ(tables.size(), 2);
    EXPECT_NE(tables[0].axis, tables[1].axis);
    EXPECT_EQ(tables[0].value_bytes, 8);
  }
}

TEST_F(TableChoice, DoublesTakeEightBytes) {
  const auto layout = cuda::lay_out_essentials(compiled(load(kDoubles, k) <= load(kDoubles, q)));
  EXPECT_EQ(layout.bound_tables.at(0).value_bytes, 8);
  EXPECT_EQ(of_values(load(kDoubles, k) <= load(kDoubles, q)).at(0).value_bytes, 8);
}

TEST_F(TableChoice, ValuesBeyondTheRoomInSharedMemoryAreComputedInPlace) {
  Value score = s;
  for (int i = 0; i < 10; ++i) score = score * s + load(kFloats, q - k + i);
  EXPECT_EQ(of_values(score).size(), 6);
}

}  // namespace
}  // namespace keel::attention::compiler_test
