// Looks for the valid pairs that an audit keeps, records a fault, and makes their rows NaN.
#pragma once

#include "attention/cuda/source.h"
#include "attention/problem.h"

namespace keel::attention::cuda {

void audit(const Problem& problem, const Outputs* outputs, const Context& context);

Variant audit_variant(const Problem& problem);

jit::Source audit_source(const Program& program, const Variant& variant,
                         const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
