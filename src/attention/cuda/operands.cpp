#include "attention/cuda/operands.h"

#include <algorithm>
#include <cstddef>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace keel::attention::cuda {

int width_for(int64_t dimension, int step) {
  return static_cast<int>(round_up(dimension, step * (dimension > 256   ? 4
                                                      : dimension > 128 ? 2
                                                                        : 1)));
}

Operands forward_operands(const Problem& problem, int step) {
  const int64_t columns = problem.shape.value_dim;
  Operands operands = backward_operands(problem, step);
  operands.value_width = width_for(ceil_div(columns, ceil_div(columns, kWidestSums)), step);
  return operands;
}

Operands backward_operands(const Problem& problem, int step) {
  return {.dtype = problem.inputs.query.dtype,
          .cache_dtype = problem.inputs.key.dtype,
          .qk_width = width_for(problem.shape.head_dim, step),
          .value_width = width_for(problem.shape.value_dim, step)};
}

TensorView columns_of(TensorView tensor, int64_t first, int64_t count) {
  tensor.sizes[3] = std::clamp<int64_t>(tensor.sizes[3] - first, 0, count);
  if (tensor.numel() == 0) return tensor;
  tensor.data =
      static_cast<std::byte*>(tensor.data) + first * tensor.strides[3] * size_of(tensor.dtype);
  return tensor;
}

}  // namespace keel::attention::cuda
