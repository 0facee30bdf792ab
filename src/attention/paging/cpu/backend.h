// The append on the CPU. It throws a fault before it changes anything.
#pragma once

#include "attention/paging/layout.h"
#include "keel/context.h"

namespace keel::attention::paging::cpu {

void run(const Append& append, DTypes dtypes, const Context& context);

}  // namespace keel::attention::paging::cpu
