#include "sparse/sm90/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/arithmetic.h"

namespace keel::sparse::sm90 {
namespace {

// With one warpgroup and up to 64 tokens, the stages fill half of shared memory, so that two blocks
// share a multiprocessor.
// clang-format off
constexpr auto kTilings = std::to_array<Tiling>({
    // groups, slabs, tokens, stages, boxes, splits
    {1, 1,  16, 14, 2, 2}, {1, 1,  16, 14, 2, 3},
    {1, 1,  32, 11, 2, 1}, {1, 1,  32, 11, 2, 2}, {1, 1, 32, 11, 2, 3},
    {1, 1,  64,  7, 2, 1}, {1, 1,  64,  7, 2, 2}, {1, 1, 64,  7, 2, 3},
    {1, 1, 128,  9, 4, 1}, {1, 1, 128, 10, 2, 2},
    {2, 2,  64,  6, 4, 1},
    {2, 1,  96,  8, 3, 1},
    {2, 1, 112,  8, 7, 1},
    {2, 1, 128,  7, 4, 1}, {2, 1, 128,  8, 2, 2},
    {2, 1, 160,  6, 4, 1}, {2, 1, 160,  6, 2, 2},
    {2, 1, 192,  5, 6, 1},
    {3, 1, 112,  6, 7, 1},
    {3, 1, 128,  6, 3, 1},
    {2, 2, 112,  6, 4, 1},
    {2, 2, 128,  5, 5, 1},
    {2, 1, 256,  4, 6, 1},
});
// clang-format on

// The cost model counts cycles. Its constants are fitted to timings on an H200.
constexpr int64_t kStepLatency = 330;    // From a stage's arrival to its release.
constexpr int64_t kTileLatency = 300;    // Of the scales, and the epilogue's barriers.
constexpr int64_t kStoreCycles = 4;      // For one token of one slab.
constexpr int64_t kSplitLatency = 1200;  // Two cluster barriers, and a trip to a neighbour.
constexpr int64_t kLaunchLatency = 5000;
constexpr int64_t kLongProduct = 12 * kLaunchLatency;  // A shorter one cannot repay a launch.
constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

int64_t resident_blocks(const Tiling& tiling, const runtime::DeviceInfo& device) {
  return int64_t{device.multiprocessors} * device.blocks_with(tiling.shared_bytes());
}

// Shared memory, at 128 bytes a cycle, limits a sparse product before the tensor cores do: a stage
// is written once, and each slab reads its own values and all of the input.
int64_t cycles(const Tiling& tiling, const Shape& shape, const runtime::DeviceInfo& device) {
  const int64_t blocks = shape.likely_tiles(tiling.tokens) *
                         ceil_div(shape.features, tiling.features()) * tiling.splits;
  // Splitting pays only if all the clusters run at once. Those of three leave gaps.
  const int64_t room = resident_blocks(tiling, device) * (tiling.splits == 3 ? 3 : 4) / 4;
  if (tiling.splits > 1 && blocks > room) return kNever;

  const int64_t turns = ceil_div(blocks, device.multiprocessors);
  const int slabs = tiling.groups * tiling.slabs;
  int64_t traffic = tiling.stage_bytes() / 128 + slabs * (tiling.tokens + kSlabRows / 2);
  if (tiling.slabs > 1) traffic += traffic / 8;  // A warpgroup waits between its slabs.
  const int64_t overlap = std::min<int64_t>(turns, device.blocks_with(tiling.shared_bytes()));
  const int64_t step = std::max(traffic, kStepLatency / overlap);
  const int64_t stores = kStoreCycles * slabs * tiling.tokens;
  // A split stores its sums twice: for its neighbours, and then as output.
  const int64_t ending = kTileLatency + stores + (tiling.splits > 1 ? kSplitLatency + stores : 0);
  return turns * (ceil_div(shape.columns, kStepColumns * tiling.splits) * step + ending);
}

struct Choice {
  Tiling tiling{};
  int64_t features = 0;
  int64_t cycles = kNever;
};

Choice for_all_features(const Shape& shape, bool accurate, const runtime::DeviceInfo& device) {
  Choice best;
  for (const Tiling& tiling : kTilings) {
    if (accurate && !can_be_accurate(tiling)) continue;
    const int64_t cost = cycles(tiling, shape, device);
    if (cost < best.cycles) best = {tiling, shape.features, cost};
  }
  return best;
}

// A last wave of a few large tiles leaves most multiprocessors idle, so its features may be better
// left to a second launch, with smaller tiles.
Choice for_whole_waves(const Shape& shape, bool accurate, const runtime::DeviceInfo& device) {
  Choice best;
  for (const Tiling& tiling : kTilings) {
    if (!tiling.moves_registers() || tiling.splits > 1) continue;
    if (accurate && !can_be_accurate(tiling)) continue;
    const int64_t token_tiles = ceil_div(shape.tokens, tiling.tokens);
    const int64_t tiles = token_tiles * ceil_div(shape.features, tiling.features());
    const int64_t in_whole_waves = tiles - tiles % device.multiprocessors;
    const int64_t features = in_whole_waves / token_tiles * tiling.features();
    if (features == 0 || features >= shape.features) continue;
    const Shape rest{shape.tokens, shape.features - features, shape.columns};
    const int64_t cost = cycles(tiling, {shape.tokens, features, shape.columns}, device) +
                         kLaunchLatency + for_all_features(rest, accurate, device).cycles;
    if (cost < best.cycles) best = {tiling, features, cost};
  }
  return best;
}

}  // namespace

std::span<const Tiling> tilings() { return kTilings; }

bool can_be_accurate(const Tiling& tiling) { return tiling.tokens <= 192; }

Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device) {
  Choice choice = for_all_features(shape, accurate, device);
  if (shape.groups == 1 && choice.cycles > kLongProduct) {
    const Choice other = for_whole_waves(shape, accurate, device);
    if (other.cycles < choice.cycles - choice.cycles / 50)
      choice = other;  // Beyond the model's error.
  }
  const Tiling& tiling = choice.tiling;
  const int64_t token_tiles = shape.most_tiles(tiling.tokens);
  const int64_t feature_tiles = ceil_div(choice.features, tiling.features());
  const int64_t blocks = token_tiles * feature_tiles * tiling.splits;
  const int64_t grid =
      tiling.splits > 1 ? blocks : std::min(blocks, resident_blocks(tiling, device));
  return {tiling, static_cast<int>(token_tiles), static_cast<int>(feature_tiles),
          static_cast<int>(grid)};
}

}  // namespace keel::sparse::sm90
