// Attention for a few queries on the CPU.
#pragma once

#include "attention/decode/problem.h"

namespace keel::attention::cpu {

// There is at least one query. The LSE's residual is written only if it has data.
void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context);

}  // namespace keel::attention::cpu
