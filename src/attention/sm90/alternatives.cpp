#include "attention/sm90/alternatives.h"

#include <algorithm>
#include <array>
#include <limits>

#include "attention/cuda/work_list.h"
#include "attention/sm90/fit.h"
#include "attention/sm90/tiling.h"
#include "base/arithmetic.h"

namespace keel::attention::sm90 {
namespace {

// Each is a part of the one before. Tables and blocks are laid out for tiles that divide 128, and
// only a bare program leaves the registers for others. A mask leaves fewer, and its edge cuts more
// off a tall tile.
enum class Calls { kAny, kBare, kUnmasked };

struct Alternative {
  int most_width;
  Calls calls;
  double pair_time;  // Against that of the usual tiles.
  ForwardTiling tiling;
};

// Tall tiles load each key once for 192 queries.
constexpr ForwardTiling tall(int keys) {
  return {.keys = keys, .stages = 2, .store_columns = 64, .groups = 3};
}

// Short ones run three to a multiprocessor, which hides the start and the end of each item.
constexpr ForwardTiling short_of(int keys) {
  return {.keys = keys,
          .stages = 2,
          .store_columns = 64,
          .ping_pong = false,
          .groups = 1,
          .resident_blocks = 3};
}

// Of each height, a call has the first row that takes it.
constexpr auto kAlternatives = std::to_array<Alternative>({
    {64, Calls::kUnmasked, 0.86, tall(112)},
    {80, Calls::kBare, 0.88, tall(96)},
    {96, Calls::kUnmasked, 0.96, tall(96)},
    {128, Calls::kUnmasked, 0.95, tall(80)},
    {64, Calls::kBare, 1.05, short_of(80)},
    {64, Calls::kAny, 1.1, short_of(64)},
});

// To start and to end an item, in the time of a usual tile.
constexpr double kItemTime = 1.3;
constexpr double kTallItemTime = 1.55;
// Short tiles load the most keys, and TMA is slow with rows that straddle lines of the cache.
constexpr double kStraddlingTime = 1.55;
constexpr double kLeastBareDensity = 0.4;

Calls kind_of(const Problem& problem, const Variant& variant) {
  const Fit fit = fit_of(problem.program);
  const bool is_bare = fit.is_plain && fit.density >= kLeastBareDensity && variant.unmodified &&
                       variant.blocks == Blocks::kNone && !variant.drops &&
                       !variant.finds_max_scores;
  if (!is_bare) return Calls::kAny;
  return has_equal_items(problem) ? Calls::kUnmasked : Calls::kBare;
}

void for_each_variant(const Problem& problem, auto visit) {
  Variant variant = plan_variant(problem, Pass::kForward);
  visit(variant);
  if (variant.packed || variant.period > 1 || variant.eight_bit) return;
  const Calls kind = kind_of(problem, variant);
  const int width = std::max(variant.operands.qk_width, variant.operands.value_width);
  for (int groups = 0; const Alternative& row : kAlternatives) {
    if (row.tiling.groups == groups || width > row.most_width || kind < row.calls) continue;
    groups = row.tiling.groups;
    variant.alternative = static_cast<int>(&row - kAlternatives.data());
    visit(variant);
  }
}

double estimate_time(const Problem& problem, const Variant& variant, int multiprocessors) {
  const Shape& shape = problem.shape;
  const ForwardTiling tiling = forward_tiling(variant);
  const int64_t items = shape.batch * shape.heads * ceil_div(shape.queries, tiling.rows());
  const int64_t blocks = int64_t{multiprocessors} * tiling.resident_blocks;
  auto tiles = static_cast<double>(ceil_div(shape.keys, tiling.keys));
  auto rounds = static_cast<double>(ceil_div(items, blocks));
  if (!has_equal_items(problem)) {
    const double along_edge = 0.5 * tiling.rows() / tiling.keys;
    tiles = std::min(tiles, tiles * fit_of(problem.program).density + along_edge);
    rounds = std::max(1.0, static_cast<double>(items) / static_cast<double>(blocks));
  }
  double pair_time = variant.alternative < 0 ? 1 : kAlternatives.at(variant.alternative).pair_time;
  if (tiling.groups == 1 && shape.head_dim % 32 != 0) pair_time *= kStraddlingTime;
  const int pairs = tiling.resident_blocks * tiling.rows() * tiling.keys;
  const double item_time = tiling.groups == 3 ? kTallItemTime : kItemTime;
  return rounds * (tiles * pair_time * pairs / (kWidestTile * kWidestTile) + item_time);
}

}  // namespace

std::vector<Variant> forward_variants(const Problem& problem) {
  std::vector<Variant> variants;
  for_each_variant(problem, [&](const Variant& variant) { variants.push_back(variant); });
  return variants;
}

Variant fastest_forward(const Problem& problem, int multiprocessors) {
  Variant fastest;
  double least = std::numeric_limits<double>::infinity();
  for_each_variant(problem, [&](const Variant& variant) {
    const double time = estimate_time(problem, variant, multiprocessors);
    if (time >= least) return;
    fastest = variant;
    least = time;
  });
  return fastest;
}

ForwardTiling alternative_tiling(int alternative) { return kAlternatives.at(alternative).tiling; }

}  // namespace keel::attention::sm90
