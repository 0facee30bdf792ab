#include "attention/sm90/plan.h"

#include <algorithm>

#include "attention/cuda/decode.h"
#include "attention/cuda/limits.h"
#include "attention/cuda/work_list.h"
#include "attention/sm90/alternatives.h"
#include "attention/sm90/fit.h"
#include "attention/sm90/splits.h"
#include "attention/sm90/tiling.h"

namespace keel::attention::sm90 {
namespace {

// A few rounds of equal items need no balancing, which spares a small call the counter's launch.
Plan plan_of(const Problem& problem, const Variant& variant, const TileShape& tiles,
             const WorkList& work, int threads, int resident, const runtime::DeviceInfo& device) {
  constexpr unsigned kMostFixedRounds = 8;
  const bool is_even = has_equal_items(problem) && !variant.deterministic;
  const runtime::LaunchShape launch{
      .blocks = std::min<unsigned>(count_items(work), resident * device.multiprocessors),
      .threads = static_cast<unsigned>(threads),
      .shared_bytes = static_cast<unsigned>(shared_bytes(resident))};
  return {variant, tiles, work, launch,
          count_items(work) > launch.blocks * (is_even ? kMostFixedRounds : 1)};
}

// The lengths of packed sequences are unknown, so this takes each to be twice the mean.
KeyItems key_items_of(const Problem& problem, const TileShape& tiles) {
  const Shape& shape = problem.shape;
  const int64_t parts = problem.is_packed() ? std::max<int64_t>(problem.sequences() / 2, 1) : 1;
  const bool is_banded = problem.window.left >= 0 || problem.window.right >= 0;
  return {.count = shape.batch * shape.key_heads *
                   std::max<int64_t>(tiles.keys.count(shape.keys), parts),
          .query_tiles = shape.group() * tiles.queries.count(shape.queries / parts),
          .density = is_banded ? 0.5 : fit_of(problem.program).density};
}

void split_items(const KeyItems& items, const runtime::DeviceInfo& device, WorkList& work) {
  const int splits = choose_splits(items, device.multiprocessors);
  work.schedule.splits = work.slices_per_key_head = splits;
  work.schedule.slices *= splits;
}

// In a deterministic pass an item must trail the one before it in its slice by a few tiles. Items
// start at a steady rate, so that takes enough slices side by side. The tiles between them must
// stay in L2, which has room for fewer wide ones.
void space_items(const Problem& problem, const BackwardTiling& tiling, const KeyItems& items,
                 const runtime::DeviceInfo& device, WorkList& work) {
  const double lag_tiles = tiling.kernel == BackwardKernel::kWide ? 4 : 8;
  const double rows = lag_tiles * kBackwardTileQueries * device.multiprocessors /
                      (std::max(items.density, 0.25) * static_cast<double>(problem.shape.group()));
  work.rows_in_l2 = std::max(work.rows_in_l2, static_cast<int>(rows));
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  if (!device.is_hopper()) return "it needs Hopper";
  if (auto reason = cuda::why_not(problem, device)) return reason;
  if (problem.inputs.query.dtype == DType::kFloat32) return "it takes no float32";
  return std::nullopt;
}

Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const Variant variant = fastest_forward(problem, device.multiprocessors);
  const ForwardTiling tiling = forward_tiling(variant);
  const TileShape tiles = tiling.shape(variant.period);
  const int64_t row_bytes =
      (variant.eight_bit ? 1 : 2) *
      (shape.head_dim + std::min<int64_t>(shape.value_dim, variant.operands.value_width));
  WorkList work = plan_work_list(problem, /*holds_keys=*/false, tiles, row_bytes, device);
  work.most_decoded = most_decoded_queries(problem);
  return plan_of(problem, variant, tiles, work, tiling.threads(), tiling.resident_blocks, device);
}

Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const Variant variant = plan_variant(problem, Pass::kBackward);
  const BackwardTiling tiling = backward_tiling(variant);
  const TileShape tiles = tiling.shape(variant.period);
  // Q and dO, and the float32 sums for dQ.
  const int64_t row_bytes =
      shape.group() * (2 * (shape.head_dim + shape.value_dim) + 4 * variant.operands.qk_width);
  WorkList work = plan_work_list(problem, /*holds_keys=*/true, tiles, row_bytes, device);
  const KeyItems items = key_items_of(problem, tiles);
  split_items(items, device, work);
  if (variant.deterministic) space_items(problem, tiling, items, device, work);
  fit_rounds(problem, work);
  Plan plan = plan_of(problem, variant, tiles, work, tiling.threads(), 1, device);
  plan.launch.cooperative = variant.deterministic;
  return plan;
}

}  // namespace keel::attention::sm90
