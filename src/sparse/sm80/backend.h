// The sparse product on Ampere, Ada and Blackwell. The arguments have been validated, and may be
// empty.
#pragma once

#include "keel/sparse.h"

namespace keel::sparse::sm80 {

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context);

}  // namespace keel::sparse::sm80
