// What follows an audit of the values that are computed from the score.
#pragma once

#include <variant>

#include "attention/problem.h"
#include "jit/compile.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// Records a fault for the rows whose LSE in `marks` is finite, and makes their results NaN.
void spoil_marked_rows(const Problem& problem, const TensorView& marks, const Outputs& outputs,
                       const Context& context);

jit::Source marked_rows_source(std::monostate variant, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
