// Attention on mma.sync, for every card from Ampere on. Hopper uses it for float32.
#pragma once

#include "attention/problem.h"

namespace keel::attention::sm80 {

void forward(const Problem& problem, const Outputs& outputs, const Context& context);

// The shape has at least one batch and one head.
void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context);

}  // namespace keel::attention::sm80
