// A call that has been validated and laid out.
#pragma once

#include "keel/rotary.h"
#include "rotary/arguments.h"

namespace keel::rotary {

struct Problem {
  Rotation rotation;
  DType dtype;
  DType table_dtype;
};

Problem validate(const Inputs& inputs, const TensorView& output);

}  // namespace keel::rotary
