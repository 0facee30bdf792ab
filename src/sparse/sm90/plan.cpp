#include "sparse/sm90/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/arithmetic.h"

namespace keel::sparse::sm90 {
namespace {

// Up to 64 tokens, the stages fill half of shared memory, so that two blocks share a
// multiprocessor.
// clang-format off
constexpr auto kTilings = std::to_array<Tiling>({
    // groups, tokens, stages, multicast, splits
    {1,  16, 14, 1, 1}, {1,  16, 14, 1, 2}, {1, 16, 14, 1, 3},
    {1,  32, 11, 1, 1}, {1,  32, 11, 1, 2}, {1, 32, 11, 1, 3},
    {1,  64,  7, 1, 1}, {1,  64,  7, 1, 2}, {1, 64,  7, 1, 3},
    {1, 128, 10, 1, 1}, {1, 128, 10, 1, 2},
    {2, 128,  8, 1, 1}, {2, 128,  8, 1, 2},
    {3, 128,  6, 2, 1},
    {2, 192,  6, 1, 1},
    {2, 256,  4, 2, 1},
});
// clang-format on

// The cost model counts cycles. Its two constants are fitted to timings on an H100.
constexpr int64_t kStepLatency = 330;   // From a stage's arrival to its release.
constexpr int64_t kSplitLatency = 600;  // Two cluster barriers, and a trip to a neighbour.

int64_t blocks_at_once(const Tiling& tiling, const runtime::DeviceInfo& device) {
  return device.blocks_with(tiling.shared_bytes());
}

Plan plan_with(const Tiling& tiling, const Shape& shape, const runtime::DeviceInfo& device) {
  const int64_t token_tiles = ceil_div(shape.tokens, tiling.tokens);
  const int64_t feature_tiles = ceil_div(shape.features, tiling.features() * tiling.multicast);
  const int64_t tiles = token_tiles * feature_tiles;
  const int64_t resident =
      std::max(device.multiprocessors / tiling.cluster(), 1) * blocks_at_once(tiling, device);
  const int64_t clusters = tiling.splits > 1 ? tiles : std::min(tiles, resident);
  return {tiling, static_cast<int>(token_tiles), static_cast<int>(feature_tiles),
          static_cast<int>(clusters * tiling.cluster())};
}

// Shared memory, at 128 bytes a cycle, limits a sparse product before the tensor cores do: a stage
// is written once, and each warpgroup reads its own values and all of the input.
int64_t cycles(const Plan& plan, const Shape& shape, const runtime::DeviceInfo& device) {
  const Tiling& tiling = plan.tiling;
  const int64_t turns = ceil_div(int64_t{plan.token_tiles} * plan.feature_tiles * tiling.cluster(),
                                 device.multiprocessors);
  const int64_t traffic =
      tiling.stage_bytes() / 128 + tiling.groups * (tiling.tokens + kSlabRows / 2);
  const int64_t step =
      std::max(traffic, kStepLatency / std::min(turns, blocks_at_once(tiling, device)));
  const int64_t adding_up =
      tiling.splits > 1 ? kSplitLatency + 8 * tiling.groups * tiling.tokens : 0;
  const int64_t steps = std::max<int64_t>(ceil_div(shape.columns, kStepColumns * tiling.splits), 1);
  return turns * (steps * step + adding_up);
}

}  // namespace

std::span<const Tiling> tilings() { return kTilings; }

bool can_be_accurate(const Tiling& tiling) { return tiling.tokens <= 192; }

bool can_store_by_tma(const Tiling& tiling) {
  return tiling.splits == 1 && tiling.tokens % (2 * kStoreTokens) == 0;
}

Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device) {
  Plan best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const Tiling& tiling : kTilings) {
    if (accurate && !can_be_accurate(tiling)) continue;
    const Plan plan = plan_with(tiling, shape, device);
    if (const int64_t cost = cycles(plan, shape, device); cost < least) {
      best = plan;
      least = cost;
    }
  }
  return best;
}

}  // namespace keel::sparse::sm90
