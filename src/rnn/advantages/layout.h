// From tensors of any shape and strides to the three kinds of dimension that a scan has.
#pragma once

#include <array>
#include <cstdlib>

#include "keel/tensor.h"
#include "rnn/advantages/arguments.h"

namespace keel::rnn::advantages {

// By role, and null where there is none. They are validated, and not empty.
using Tensors = std::array<const TensorView*, kRoles>;

// Leaves the numbers unset.
Scan lay_out(const Tensors& tensors, int time_dim);

// Whether steps lie closer together than lanes do.
inline bool runs_along_time(const Scan& scan, Role role) {
  const Operand& operand = scan.operands[role];
  return scan.lanes == 1 ||
         (scan.steps > 1 && std::abs(operand.step_stride) < std::abs(operand.lane_stride));
}

}  // namespace keel::rnn::advantages
