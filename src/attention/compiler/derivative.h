// Derivatives by the score and by the elements of trainable captures.
#pragma once

#include <vector>

#include "attention/compiler/builder.h"

namespace keel::attention {

// Follows PyTorch at kinks and ties. A branch that is not selected contributes exactly zero.
Expr derivative(Expr value);

// The same by each load of a trainable capture, unless it is zero. The results hold no kDetach.
std::vector<LoadSlope> derivatives_by_loads(Expr value);

// `value` with every kDetach replaced by its operand.
Expr without_detach(Expr value);

}  // namespace keel::attention
