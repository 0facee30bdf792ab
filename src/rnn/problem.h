// The sizes of a validated layer.
#pragma once

#include <cstdint>

#include "keel/rnn.h"

namespace keel::rnn {

struct Problem {
  Cell cell = Cell::kLstm;
  DType dtype = DType::kFloat32;
  Precision precision = Precision::kIeee;
  bool projects = false;
  int64_t steps = 0;
  int64_t batch = 0;
  int64_t inputs = 0;
  int64_t hidden = 0;
  int64_t outputs = 0;
  int64_t padding = 0;  // The steps of steps x batch that packed sequences leave out.

  int gates() const { return gates_of(cell); }
  int slots() const { return slots_of(cell); }
  int64_t rows() const { return steps * batch - padding; }
};

inline Problem problem_of(const Layer& layer) {
  const bool is_packed = !layer.batch_sizes.empty();
  const auto& sizes = layer.input.sizes;
  Problem problem{
      .cell = layer.cell,
      .dtype = layer.input.dtype,
      .precision = layer.precision,
      .projects = layer.projection.has_value(),
      .steps = is_packed ? std::ssize(layer.batch_sizes) : sizes[layer.batch_first ? 1 : 0],
      .batch = is_packed ? layer.batch_sizes[0] : sizes[layer.batch_first ? 0 : 1],
      .inputs = sizes[is_packed ? 1 : 2],
      .hidden = layer.hidden_weight.sizes[0] / gates_of(layer.cell),
      .outputs = layer.hidden_weight.sizes[1]};
  if (is_packed) problem.padding = problem.steps * problem.batch - sizes[0];
  return problem;
}

}  // namespace keel::rnn
