// The rotation on the CPU.
#pragma once

#include "keel/context.h"
#include "rotary/problem.h"

namespace keel::rotary::cpu {

void run(const Problem& problem, const Context& context);

}  // namespace keel::rotary::cpu
