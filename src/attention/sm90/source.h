// The translation units that NVRTC compiles.
#pragma once

#include "attention/cuda/source.h"
#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

// A pass's kernel, with kPrepareKernel for the backward pass.
jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device);

// kFinishKernel, which is the same for every program.
jit::Source finish_source(const Variant& variant, const runtime::DeviceInfo& device);

// Adds up the shares of dK and dV.
jit::Source shares_source(DType dtype, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
