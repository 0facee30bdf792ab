#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "evaluator.h"
#include "tracer.h"

namespace keel::attention::compiler_test {
namespace {

constexpr int64_t kTile = 128;
constexpr int64_t kLength = 8 * kTile;

// The numbers of empty, partial and full tiles.
using Counts = std::array<int, 3>;

// A tile's first row and first column hold every query, key and distance that the tile does.
std::vector<Pair> edges_of(Pair corner) {
  std::vector<Pair> pairs(2 * kTile, corner);
  for (int64_t i = 0; i < kTile; ++i) {
    pairs[i].query += i;
    pairs[kTile + i].key += i;
  }
  return pairs;
}

class TileAnalysis : public testing::Test, public Tracer {
 protected:
  Counts count_tiles(const Program& program, int64_t head = 0, int64_t block_state = 0) const {
    Counts counts{};
    for (int64_t query = 0; query < kLength; query += kTile) {
      for (int64_t key = 0; key < kLength; key += kTile) {
        const std::vector<Scalar> values =
            run_on_tile(program, tables, edges_of({0, 0, head, query, key, block_state}));
        ++counts.at(values[program.any_kept].integer + values[program.all_kept].integer);
      }
    }
    return counts;
  }

  // As a mask, and as a score modification that returns -inf.
  Counts in_both_forms(Value mask, int64_t head = 0) const {
    const Counts counts = count_tiles(compiled(mask), head);
    EXPECT_EQ(count_tiles(compiled(where(mask, s, -kInf)), head), counts);
    return counts;
  }

  bool needs_only_the_corners(Value mask) const {
    const Program program = compiled(mask);
    return std::all_of(program.bounded.begin(), program.bounded.end(), [&](NodeId id) {
      return program.graph[id].op == Op::kQuery || program.graph[id].op == Op::kKey;
    });
  }

  void fill(Capture capture, auto value_at) {
    for (int64_t i = 0; i < kLength; ++i) tables[capture].push_back(value_at(i));
  }

  Tables tables;
  Value d = abs(q - k);
};

TEST_F(TileAnalysis, IsExactOnTheEightReferenceMasks) {
  EXPECT_EQ(in_both_forms(k <= q), (Counts{28, 8, 28}));
  EXPECT_EQ(in_both_forms(d <= 256), (Counts{30, 12, 22}));
  EXPECT_EQ(in_both_forms(equal(q / 64, k / 64)), (Counts{56, 8, 0}));
  EXPECT_EQ(in_both_forms(equal((q + k) % 2, 0)), (Counts{0, 64, 0}));
  EXPECT_EQ(in_both_forms(equal(h % 2, 0) & (k <= q), 0), (Counts{28, 8, 28}));
  EXPECT_EQ(in_both_forms(equal(h % 2, 0) & (k <= q), 1), (Counts{64, 0, 0}));
  EXPECT_EQ(in_both_forms(equal(k % 4, 0) | equal(q, k)), (Counts{0, 64, 0}));
  EXPECT_EQ(in_both_forms((k <= q) | (k < 4)), (Counts{28, 8, 28}));
  EXPECT_EQ(in_both_forms(equal(d, 0) | equal(d & (d - 1), 0)), (Counts{22, 42, 0}));
}

TEST_F(TileAnalysis, SimpleMasksNeedNoTable) {
  for (const Value mask : {k <= q, d <= 256, equal(q / 64, k / 64), equal(q / 100, k / 100),
                           equal(h % 2, 0) & (k <= q), (k <= q) | (k < load(kInt64s, b)),
                           k <= q + load(kInt64s, b), equal((q + k) % 2, 0)}) {
    EXPECT_TRUE(needs_only_the_corners(mask)) << to_string(compiled(mask));
  }
}

TEST_F(TileAnalysis, BoundsTheLargestPartAlongOneAxis) {
  const Value dilated = equal(d % 11, 0);
  const Program program = compiled(dilated & (k < 500) & (d < 300));
  ASSERT_EQ(program.bounded.size(), 2);
  Program parts = program;
  parts.keep = std::max(program.bounded[0], program.bounded[1]);
  EXPECT_EQ(formula(parts, &Program::keep), "t0 = abs(q - k)\n((t0 % 11) == 0) & (t0 < 300)");
}

TEST_F(TileAnalysis, IsExactOnPackedDocuments) {
  // Documents cover tiles 0 to 2, 2 to 4, and 5 to 7.
  const auto document = [](int64_t i) { return Scalar::of_int(int{i >= 300} + int{i >= 640}); };
  for (const Capture ids : {kInt32s, kInt64s}) {
    fill(ids, document);
    const Value same_document = equal(load(ids, q), load(ids, k));
    EXPECT_EQ(in_both_forms(same_document), (Counts{38, 9, 17}));
    EXPECT_EQ(in_both_forms(same_document & (k <= q)), (Counts{47, 12, 5}));
  }
}

TEST_F(TileAnalysis, FollowsInt64ValuesThatDoNotOverflow) {
  fill(kInt64s, [](int64_t i) { return Scalar::of_int(i + kTile); });
  EXPECT_EQ(in_both_forms(abs(load(kInt64s, q) - load(kInt64s, k)) <= 256), (Counts{30, 12, 22}));
  EXPECT_EQ(in_both_forms(k <= q + load(kInt64s, b)), (Counts{21, 7, 36}));
}

TEST_F(TileAnalysis, GivesUpOnValuesThatOverflow) {
  fill(kInt64s, [](int64_t) { return Scalar::of_int(kIntMax - 5); });
  EXPECT_EQ(in_both_forms(k <= q + load(kInt64s, b)), (Counts{0, 64, 0}));
}

TEST_F(TileAnalysis, FindsPaddingInABias) {
  fill(kFloats, [](int64_t i) { return Scalar::of_float(i < 300 ? 0.5F : -INFINITY); });
  EXPECT_EQ(count_tiles(compiled(s + load(kFloats, k))), (Counts{40, 8, 16}));
}

TEST_F(TileAnalysis, GivesUpOnATileWithNan) {
  fill(kFloats, [](int64_t i) { return Scalar::of_float(i == 5 ? NAN : 1); });
  EXPECT_EQ(in_both_forms(load(kFloats, k) <= to_float(q + 1)), (Counts{0, 8, 56}));
}

TEST_F(TileAnalysis, ABlockMaskOverridesTheMaskButNotTheScore) {
  const Signature with_blocks = signature_with(24, true);
  const Program mask = compiled(k <= q, with_blocks);
  EXPECT_EQ(count_tiles(mask, 0, 0), (Counts{64, 0, 0}));
  EXPECT_EQ(count_tiles(mask, 0, 1), (Counts{28, 8, 28}));
  EXPECT_EQ(count_tiles(mask, 0, 2), (Counts{0, 0, 64}));
  EXPECT_EQ(count_tiles(compiled(where(k <= q, s, -kInf), with_blocks), 0, 2), (Counts{28, 8, 28}));
}

}  // namespace
}  // namespace keel::attention::compiler_test
