// The states of a mask's blocks, on any GPU.
#pragma once

#include "attention/problem.h"

namespace keel::attention::cuda {

void classify_blocks(const MaskProblem& problem, const Context& context);

}  // namespace keel::attention::cuda
