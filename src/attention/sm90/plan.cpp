#include "attention/sm90/plan.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace keel::attention::sm90 {
namespace {

// Each half of L2 keeps its own copy of what its multiprocessors read, and streamed tiles need
// room.
constexpr int kL2Fraction = 3;

// How many key heads can be swept at once, if their tiles share `bytes` for each.
int64_t key_heads_in_l2(int64_t bytes, const runtime::DeviceInfo& device) {
  return std::max<int64_t>(device.l2_bytes / kL2Fraction / std::max<int64_t>(bytes, 1), 1);
}

Plan plan_of(const Variant& variant, int64_t slices, int64_t tiles, int64_t slices_per_round,
             const runtime::DeviceInfo& device) {
  return {.variant = variant,
          .schedule = {.claimed = nullptr,
                       .slices = static_cast<int>(slices),
                       .tiles = static_cast<int>(tiles),
                       .slices_per_round = static_cast<int>(std::min(slices, slices_per_round))},
          .grid = static_cast<int>(std::min<int64_t>(slices * tiles, device.multiprocessors))};
}

}  // namespace

Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const int64_t key_and_value_bytes = shape.keys * (shape.head_dim + shape.value_dim) * 2;
  return plan_of(variant_of(problem, Pass::kForward), shape.batch * shape.heads,
                 ceil_div(shape.queries, kForwardTileQueries),
                 key_heads_in_l2(key_and_value_bytes, device) * (shape.heads / shape.key_heads),
                 device);
}

Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  // Q and dO, and the float32 sums for dQ.
  const int64_t query_bytes = shape.heads / shape.key_heads * shape.queries *
                              ((shape.head_dim + shape.value_dim) * 2 + shape.head_dim * 4);
  const Variant variant = variant_of(problem, Pass::kBackward);
  return plan_of(variant, shape.batch * shape.key_heads,
                 ceil_div(shape.keys, tile_keys(variant.head_dim)),
                 key_heads_in_l2(query_bytes, device), device);
}

}  // namespace keel::attention::sm90
