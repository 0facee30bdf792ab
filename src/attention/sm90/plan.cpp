#include "attention/sm90/plan.h"

#include <algorithm>

#include "attention/sm90/fit.h"

namespace keel::attention::sm90 {
namespace {

Plan plan_of(const Variant& variant, const Shape& shape, int64_t slices, int64_t slices_per_round,
             const runtime::DeviceInfo& device) {
  const bool forward = variant.pass == Pass::kForward;
  const Tiles queries(forward ? kForwardTileQueries : kBackwardTileQueries, variant.period);
  const Tiles keys = key_tiles_of(variant);
  const int64_t tiles = forward ? queries.count(shape.queries) : keys.count(shape.keys);
  return {.variant = variant,
          .queries = queries,
          .keys = keys,
          .schedule = {.claimed = nullptr,
                       .slices = static_cast<int>(slices),
                       .tiles = static_cast<int>(tiles),
                       .slices_per_round = static_cast<int>(std::min(slices, slices_per_round))},
          .grid = static_cast<int>(std::min<int64_t>(slices * tiles, device.multiprocessors))};
}

}  // namespace

Tiles key_tiles_of(const Variant& variant) {
  return Tiles(variant.halves_keys ? kTileKeys / 2 : tile_keys(variant.head_dim), variant.period);
}

Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const int64_t key_and_value_bytes = shape.keys * (shape.head_dim + shape.value_dim) * 2;
  return plan_of(fitted_variant(problem, Pass::kForward), shape, shape.batch * shape.heads,
                 key_heads_in_l2(key_and_value_bytes, device) * shape.group(), device);
}

Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  // Q and dO, and the float32 sums for dQ.
  const int64_t query_bytes =
      shape.group() * shape.queries * ((shape.head_dim + shape.value_dim) * 2 + shape.head_dim * 4);
  return plan_of(fitted_variant(problem, Pass::kBackward), shape, shape.batch * shape.key_heads,
                 key_heads_in_l2(query_bytes, device), device);
}

}  // namespace keel::attention::sm90
