// Attention on Hopper GPUs.
#pragma once

#include "attention/problem.h"

namespace keel::attention::sm90 {

void forward(const Problem& problem, const Outputs& outputs, const Context& context);

// The shape has at least one batch and one head.
void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context);

}  // namespace keel::attention::sm90
