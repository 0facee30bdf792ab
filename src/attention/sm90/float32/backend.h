// The passes of float32 attention. They take any strides, and so copy nothing.
#pragma once

#include "attention/problem.h"
#include "attention/sm90/plan.h"

namespace keel::attention::sm90::float32 {

// The shape has at least one batch and one head.
void forward(const Problem& problem, const Variant& variant, const Outputs& outputs,
             const Context& context);

void backward(const Problem& problem, const Variant& variant, const Outputs& saved,
              const Gradients& gradients, const Context& context);

}  // namespace keel::attention::sm90::float32
