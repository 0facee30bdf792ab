// Finds the calls whose modification indexes outside a capture or divides by zero.
#pragma once

#include <optional>

#include "attention/problem.h"

namespace keel::attention {

// The same call with the audit as its program, unless its sizes rule out every fault. Throws for a
// fault that the sizes prove.
std::optional<Problem> plan_audit(const Problem& problem);
std::optional<Problem> plan_audit(const MaskProblem& problem);

// After the call itself. The CPU throws for a fault. A GPU records it, and makes the rows of
// `outputs` that it has reached NaN.
void run_audit(const Problem& audit, const Outputs* outputs, const Context& context);

}  // namespace keel::attention
