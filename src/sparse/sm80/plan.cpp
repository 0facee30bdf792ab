#include "sparse/sm80/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/arithmetic.h"

namespace keel::sparse::sm80 {
namespace {

// The stages are the most that help. A card with less shared memory gets fewer.
// clang-format off
constexpr auto kTilings = std::to_array<Tiling>({
    // features and tokens of a warp, warps over features, tokens and columns, stages
    {32,  8, 1, 1, 4, 4},
    {32, 16, 1, 1, 4, 4},
    {32, 32, 1, 1, 4, 3},
    {64, 32, 1, 2, 2, 3},
    {64, 32, 2, 2, 1, 4},
    {64, 64, 2, 2, 1, 3},
    {64, 64, 4, 2, 1, 3},
});
// clang-format on

constexpr int kSchedulers = 4;  // Of a multiprocessor, each with its own tensor core.
constexpr int kLeastStages = 2;

// Hopper and the B200 accept the FP8 instruction too, but ptxas makes it of float16 ones there,
// with shuffles that widening by hand does not need.
bool multiplies_float8(const runtime::DeviceInfo& device) {
  return device.level() == 89 || device.level() >= 120;
}

// With a warp for each scheduler, a block needs a second beside it to hide its barriers.
Design fitted(Design design, const runtime::DeviceInfo& device) {
  const int room = device.shared_bytes_for_each(design.tiling.warps() > kSchedulers ? 1 : 2);
  while (design.tiling.stages > kLeastStages && design.shared_bytes() > room) {
    --design.tiling.stages;
  }
  return design;
}

// The cost model counts cycles. Its constants come from the kernels' instruction counts and the
// A100's published rates.
constexpr int64_t kProductCycles = 32;       // 16 features by 8 tokens by a step.
constexpr int64_t kValueCycles = 170;        // Widening 16 features by a step.
constexpr int64_t kInputCycles = 150;        // Widening 8 tokens by a step.
constexpr int64_t kCacheBytesPerCycle = 32;  // From L2, for each multiprocessor.
constexpr int64_t kMemoryBytesPerCycle = 12;
constexpr int64_t kStageCycles = 200;  // The barrier, and starting the copies.
constexpr int64_t kTileCycles = 1000;  // The first copies' latency, and the epilogue.
constexpr int64_t kLaunchCycles = 4000;

int64_t warp_step_cycles(const Design& design) {
  const int64_t rows = design.tiling.warp_features / 16;
  const int64_t columns = design.tiling.warp_tokens / 8;
  int64_t widening = 0;
  if (design.method == Method::kWidened) widening = rows * kValueCycles + columns * kInputCycles;
  if (design.method == Method::kWidenedAhead) widening = rows * kValueCycles;
  return std::max(rows * columns * kProductCycles, widening);
}

double cycles(const Plan& plan, const Shape& shape, const runtime::DeviceInfo& device) {
  const auto& [method, tiling] = plan.design;
  const int64_t turns =
      ceil_div(shape.likely_tiles(tiling.tokens()) * plan.feature_tiles, device.multiprocessors);
  const int64_t stage = std::max(warp_step_cycles(plan.design) * tiling.warps() / kSchedulers,
                                 tiling.stage_bytes(method) / kCacheBytesPerCycle);
  const int64_t stages = ceil_div(shape.columns, int64_t{kStepColumns} * tiling.splits);
  const int64_t tile = stages * (stage + kStageCycles) + kTileCycles;
  // Widening ahead reads a byte and writes two.
  const int64_t ahead = method == Method::kWidenedAhead
                            ? kLaunchCycles + 3 * shape.tokens * shape.columns /
                                                  (kMemoryBytesPerCycle * device.multiprocessors)
                            : 0;
  return static_cast<double>(turns) * static_cast<double>(tile) + static_cast<double>(ahead);
}

}  // namespace

std::vector<Design> designs(bool accurate, const runtime::DeviceInfo& device) {
  std::vector<Design> found;
  found.reserve(2 * kTilings.size());
  const auto offer = [&](Method method, const Tiling& tiling) {
    const Design design = fitted({method, tiling}, device);
    if (design.shared_bytes() <= device.shared_bytes_per_block) found.push_back(design);
  };
  for (const Tiling& tiling : kTilings) {
    if (multiplies_float8(device)) {
      offer(accurate ? Method::kFloat8Accurate : Method::kFloat8, tiling);
    } else {
      offer(Method::kWidened, tiling);
      if (tiling.tokens() >= 128) offer(Method::kWidenedAhead, tiling);
    }
  }
  return found;
}

Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device) {
  Plan best;
  double least = std::numeric_limits<double>::infinity();
  for (const Design& design : designs(accurate, device)) {
    const Plan plan{design, static_cast<int>(shape.most_tiles(design.tiling.tokens())),
                    static_cast<int>(ceil_div(shape.features, design.tiling.features()))};
    if (const double cost = cycles(plan, shape, device); cost < least) {
      best = plan;
      least = cost;
    }
  }
  return best;
}

}  // namespace keel::sparse::sm80
