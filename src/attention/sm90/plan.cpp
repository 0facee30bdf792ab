#include "attention/sm90/plan.h"

#include <algorithm>

#include "attention/cuda/decode.h"
#include "attention/cuda/limits.h"
#include "attention/cuda/work_list.h"
#include "attention/sm90/tiling.h"

namespace keel::attention::sm90 {
namespace {

// A few rounds of equal items need no balancing, which spares a small call the counter's launch.
Plan plan_of(const Problem& problem, const Variant& variant, const TileShape& tiles,
             const WorkList& work, int threads, const runtime::DeviceInfo& device) {
  constexpr unsigned kMostFixedRounds = 8;
  const Program& program = *problem.program;
  const bool is_even =
      program.graph[program.keep].op == Op::kConst && !variant.packed && !variant.deterministic;
  const runtime::LaunchShape launch{
      .blocks = std::min<unsigned>(count_items(work), device.multiprocessors),
      .threads = static_cast<unsigned>(threads),
      .shared_bytes = kSharedBytes};
  return {variant, tiles, work, launch,
          count_items(work) > launch.blocks * (is_even ? kMostFixedRounds : 1)};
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
  const Variant variant = plan_variant(problem, Pass::kForward);
  const TileShape tiles = forward_tiling(variant).shape(variant.period);
  const int64_t row_bytes =
      2 * (shape.head_dim + std::min<int64_t>(shape.value_dim, variant.operands.value_width));
  WorkList work = plan_work_list(problem, /*holds_keys=*/false, tiles, row_bytes, device);
  work.most_decoded = most_decoded_queries(problem);
  return plan_of(problem, variant, tiles, work, kForwardThreads, device);
}

Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const Variant variant = plan_variant(problem, Pass::kBackward);
  const BackwardTiling tiling = backward_tiling(variant);
  const TileShape tiles = tiling.shape(variant.period);
  // Q and dO, and the float32 sums for dQ.
  const int64_t row_bytes =
      shape.group() * (2 * (shape.head_dim + shape.value_dim) + 4 * variant.operands.qk_width);
  const WorkList work = plan_work_list(problem, /*holds_keys=*/true, tiles, row_bytes, device);
  Plan plan = plan_of(problem, variant, tiles, work, tiling.threads(), device);
  plan.launch.cooperative = variant.deterministic;
  return plan;
}

}  // namespace keel::attention::sm90
