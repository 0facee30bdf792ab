#include "attention/sm80/plan.h"

#include <algorithm>

namespace keel::attention::sm80 {

Variant plan(const Problem& problem, Pass pass) {
  const Variant usual = variant_of(problem, pass);
  const Shape& shape = problem.shape;
  return {.pass = pass,
          .dtype = DType::kFloat32,
          .head_dim = width_for(static_cast<int>(std::max(shape.head_dim, shape.value_dim))),
          .blocks = usual.blocks,
          .drops = usual.drops};
}

}  // namespace keel::attention::sm80
