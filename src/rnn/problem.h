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

  int gates() const { return cell == Cell::kLstm ? 4 : 3; }
};

inline Problem problem_of(const Layer& layer) {
  Problem problem{.cell = layer.cell,
                  .dtype = layer.input.dtype,
                  .precision = layer.precision,
                  .projects = layer.projection.has_value(),
                  .steps = layer.input.sizes[0],
                  .batch = layer.input.sizes[1],
                  .inputs = layer.input.sizes[2],
                  .outputs = layer.hidden_weight.sizes[1]};
  problem.hidden = layer.hidden_weight.sizes[0] / problem.gates();
  return problem;
}

}  // namespace keel::rnn
