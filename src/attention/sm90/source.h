// The translation units that NVRTC compiles.
#pragma once

#include "attention/cuda/source.h"
#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

// A pass's kernel, with keel_attention_prepare for the backward pass.
jit::Source program_source(const Program& program, const Variant& variant,
                           const runtime::DeviceInfo& device);

// keel_attention_finish.
jit::Source finish_source(const Variant& variant, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
