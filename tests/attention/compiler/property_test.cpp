// What must hold for every program, checked on seeded random ones.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "attention/compiler/parse.h"
#include "random_program.h"

namespace keel::attention::compiler_test {
namespace {

constexpr int kPrograms = 4000;
constexpr int kSamples = 12;

struct Case {
  explicit Case(int seed, bool repeats = false) : dice(seed), tables(dice.tables()) {
    while (!draws_program(seed, repeats)) {
    }
  }

  // The compiler refuses one with a divisor that is always zero.
  bool draws_program(int seed, bool repeats) {
    const Tracer tracer;
    const Value score = RandomProgram(dice, tracer, true).any(Type::kFloat, 1 + seed % 4);
    RandomProgram masks(dice, tracer, false);
    const Value mask =
        repeats ? masks.periodic(1 + seed % 3) : masks.any(Type::kBool, 1 + seed % 5);
    text = tracer.text(score, mask);
    const int index_bits = dice.pick({24, 31});
    try {
      program = *compile(text, signature_with(index_bits, dice.one_in(4)));
      return true;
    } catch (const std::invalid_argument& error) {
      if (std::string_view(error.what()).find("divisor") == std::string_view::npos) throw;
      return false;
    }
  }

  int bits() const { return program.signature.index_bits; }

  std::vector<Pair> random_tile(int64_t period = 1) {
    const Pair corner{0, dice.below(3), dice.below(3), dice.index(bits(), 4 * period),
                      dice.index(bits(), 4 * period)};
    const int64_t rows = 1 + dice.below(4);
    const int64_t columns = 1 + dice.below(4);
    const int64_t first_state = dice.below(3);
    const int64_t other_state = dice.one_in(2) ? first_state : dice.below(3);
    std::vector<Pair> pairs;
    pairs.reserve(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      pairs.push_back({0, corner.batch, corner.head, corner.query + i / columns * period,
                       corner.key + i % columns * period, i == 0 ? first_state : other_state});
    }
    return pairs;
  }

  // `tile` and a few pairs of the same batch, head and residues, near it or far away.
  std::vector<Pair> random_region_around(std::vector<Pair> tile, int64_t period) {
    const auto another = [&](int64_t index) {
      return dice.index(bits(), period) / period * period + index % period;
    };
    for (int64_t extra = 1 + dice.below(3); extra > 0; --extra) {
      Pair pair = tile.front();
      if (!dice.one_in(3)) pair.key = another(pair.key);
      if (dice.one_in(2)) pair.query = another(pair.query);
      if (dice.one_in(4)) pair.block_state = dice.below(3);
      tile.push_back(pair);
    }
    return tile;
  }

  Dice dice;
  Tables tables;
  std::string text;
  Program program;
};

// The one place here where the sign of a zero, which simplification does not keep, would show.
bool divides_by_zero(const Source& source, const std::vector<Scalar>& values) {
  return std::any_of(source.nodes.begin(), source.nodes.end(), [&](const Node& node) {
    return is_real(node.type) && (node.op == Op::kDiv || node.op == Op::kFloorDiv) &&
           values[node.operands[1]].real == 0;
  });
}

TEST(RandomPrograms, KeepTheirScoresAndMasks) {
  int kept = 0;
  int masked_by_score = 0;
  for (int seed = 0; seed < kPrograms; ++seed) {
    Case test(seed);
    const Program& program = test.program;
    const Source source = parse(test.text, program.signature.captures);
    for (int sample = 0; sample < kSamples; ++sample) {
      const Pair pair = test.dice.pair(test.bits());
      const std::vector<Scalar> written = run(source.nodes, test.tables, pair);
      if (divides_by_zero(source, written)) continue;
      const std::vector<Scalar> compiled = run(program, test.tables, pair);

      const int64_t state = program.signature.has_block_mask ? pair.block_state : 1;
      const bool mask = state == 2 || (state == 1 && written[source.mask].integer != 0);
      const double score = written[source.score].real;
      if (compiled[program.keep].integer != 0) {
        ASSERT_TRUE(mask && same(compiled[program.score].real, score)) << "seed " << seed;
        ++kept;
      } else if (mask) {
        ASSERT_TRUE(score == -kInf || std::isnan(score)) << "seed " << seed;
        ++masked_by_score;
      }
    }
  }
  EXPECT_GT(kept, kPrograms);
  EXPECT_GT(masked_by_score, kPrograms / 4);
}

TEST(RandomPrograms, StayInsideTheirRanges) {
  for (int seed = 0; seed < kPrograms; ++seed) {
    Case test(seed);
    const Program& program = test.program;
    for (int sample = 0; sample < kSamples; ++sample) {
      const std::vector<Scalar> values = run_on_tile(
          program, test.tables,
          sample % 4 == 0 ? test.random_tile() : std::vector{test.dice.pair(test.bits())});
      for (size_t id = 0; id < values.size(); ++id) {
        if (values[id].type != Type::kInt) continue;
        ASSERT_GE(values[id].integer, program.ranges[id].lower) << "seed " << seed;
        ASSERT_LE(values[id].integer, program.ranges[id].upper) << "seed " << seed;
      }
    }
  }
}

// What the tile tests say of some pairs.
struct Verdict {
  bool is_empty = false;
  bool is_full = false;
};

Verdict judge(const Case& test, std::span<const Pair> pairs, bool periodic) {
  const Program& program = test.program;
  const std::vector<Scalar> tile = run_on_tile(program, test.tables, pairs);
  return {tile[periodic ? program.periodic.any_kept : program.any_kept].integer == 0,
          tile[periodic ? program.periodic.all_kept : program.all_kept].integer != 0};
}

// `check(test, tile, period)` returns the verdict that it checked. More than `decided` of them must
// be empty, and as many full, or the check would say little.
void check_random_tiles(bool periodic, int decided, const auto& check) {
  int empty = 0;
  int full = 0;
  for (int seed = 0; seed < kPrograms && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Case test(seed, periodic);
    const int64_t period = periodic ? test.program.periodic.period : 1;
    if (periodic && period == 1) continue;
    for (int sample = 0; sample < kSamples; ++sample) {
      const Verdict verdict = check(test, test.random_tile(period), period);
      empty += verdict.is_empty ? 1 : 0;
      full += verdict.is_full ? 1 : 0;
    }
  }
  EXPECT_GT(empty, decided);
  EXPECT_GT(full, decided);
}

Verdict expect_sound(Case& test, const std::vector<Pair>& tile, int64_t period) {
  const Verdict verdict = judge(test, tile, period > 1);
  const int64_t kept = std::ranges::count_if(tile, [&](const Pair& pair) {
    return run(test.program, test.tables, pair)[test.program.keep].integer != 0;
  });
  EXPECT_TRUE(!verdict.is_empty || kept == 0);
  EXPECT_TRUE(!verdict.is_full || kept == std::ssize(tile));
  return verdict;
}

TEST(RandomPrograms, NeverLoseAKeptPairNorCallAPartialTileFull) {
  check_random_tiles(false, kPrograms, expect_sound);
}

TEST(RandomPrograms, NeverMisjudgeAPeriodicTile) {
  check_random_tiles(true, kPrograms, expect_sound);
}

// Back ends judge long runs of tiles first, and must agree with any code that judges each tile.
Verdict expect_monotone(Case& test, const std::vector<Pair>& tile, int64_t period) {
  const Verdict of_tile = judge(test, tile, period > 1);
  const Verdict of_region = judge(test, test.random_region_around(tile, period), period > 1);
  EXPECT_TRUE(!of_region.is_empty || of_tile.is_empty);
  EXPECT_TRUE(!of_region.is_full || of_tile.is_full);
  return of_region;
}

TEST(RandomPrograms, JudgeEveryTileOfAnEmptyOrFullRegionAlike) {
  check_random_tiles(false, kPrograms / 2, expect_monotone);
}

TEST(RandomPrograms, JudgeEveryPeriodicTileOfAnEmptyOrFullRegionAlike) {
  check_random_tiles(true, kPrograms / 2, expect_monotone);
}

TEST(RandomPrograms, KeepThePromisesThatBackEndsRelyOn) {
  for (int seed = 0; seed < kPrograms; ++seed) {
    SCOPED_TRACE(seed);
    const Program program = Case(seed).program;
    const Graph& graph = program.graph;
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      ASSERT_NE(graph[id].op, Op::kDetach);
      for (const NodeId operand : graph[id].operands) ASSERT_LT(operand, id);
    }
    ASSERT_EQ(graph.dependence[program.keep] & (kOnScore | kOnTile), 0);
    const int tests = graph.dependence[program.any_kept] | graph.dependence[program.all_kept];
    ASSERT_EQ(tests & ~(kOnBatch | kOnHead | kOnTile), 0);
    for (const NodeId id : program.bounded) {
      ASSERT_TRUE(graph[id].op == Op::kBlockState || is_single(axis_of(graph.dependence[id])));
    }
  }
}

}  // namespace
}  // namespace keel::attention::compiler_test
