// Looks for a valid pair that an audit keeps, and throws its fault.
#pragma once

#include "attention/problem.h"

namespace keel::attention::cpu {

void audit(const Problem& problem, const Context& context);

}  // namespace keel::attention::cpu
