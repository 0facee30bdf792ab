// The passes of float32 attention. They take any strides, and so copy nothing.
#pragma once

#include "attention/problem.h"

namespace keel::attention::sm80 {

void forward(const Problem& problem, const Outputs& outputs, const Context& context);

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context);

}  // namespace keel::attention::sm80
