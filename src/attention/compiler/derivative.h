// Derivatives by the score and by the elements of trainable captures.
#pragma once

#include <vector>

#include "attention/compiler/builder.h"

namespace keel::attention {

// Follows PyTorch at kinks and ties. A branch that is not selected contributes exactly zero.
Expr derivative(Expr value);

// The same by each load of a trainable capture, unless it is zero. The results hold no marks.
std::vector<LoadSlope> derivatives_by_loads(Expr value);

// `value` with the marks kDetach and kInside replaced by what they mark.
Expr without_marks(Expr value);

}  // namespace keel::attention
