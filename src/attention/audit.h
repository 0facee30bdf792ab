// Finds the calls whose modification indexes outside a capture or divides by zero.
#pragma once

#include <functional>
#include <optional>

#include "attention/problem.h"

namespace keel::attention {

// The same call with the audit as its program, unless its sizes rule out every fault. Throws for a
// fault that the sizes prove. It leaves out the values that are computed from the score.
std::optional<Problem> plan_audit(const Problem& problem);
std::optional<Problem> plan_audit(const MaskProblem& problem);

// After the call itself. The CPU throws for a fault. A GPU records it, and makes the rows of
// `outputs` that it has reached NaN.
void run_audit(const Problem& audit, const Outputs* outputs, const Context& context);

// A forward pass of the audited call, perhaps with another program.
using Attend = std::function<void(const Problem&, const Outputs&)>;

// Runs the call, and all the audits that it needs.
void run_audited(const Problem& problem, const Outputs& outputs, const Context& context,
                 const Attend& attend);

}  // namespace keel::attention
