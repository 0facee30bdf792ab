// Wrong values in a GPU's memory, such as a length or a page number, are found by kernels after
// their call has returned. The next call on that GPU throws the first such fault, as `check` does.
#pragma once

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel {

// Waits for all of a GPU's streams. Throws std::invalid_argument for a fault that a kernel has
// recorded, which clears it, or if the context's stream is being captured. It does nothing for the
// CPU, or for a GPU that this process has not used.
void check(Device device, const Context& context = {});

}  // namespace keel
