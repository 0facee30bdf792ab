// For the values that Python code hands to torch's own operators, which would assert on a GPU.
#pragma once

#include "device/fault.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::bounds {

// One of `values` that lies outside [least, greatest] becomes the value of `fault`, which the CPU
// throws and a GPU records. They are contiguous int64.
void check(const TensorView& values, int64_t least, int64_t greatest, device::Fault fault,
           const Context& context);

}  // namespace keel::bounds
