// The translation units that NVRTC compiles.
#pragma once

#include "attention/cuda/source.h"
#include "attention/sm80/arguments.h"

namespace keel::attention::sm80 {

jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm80
