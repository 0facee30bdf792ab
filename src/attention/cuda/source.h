// The parts of the translation units for NVRTC that do not depend on the back end.
#pragma once

#include <string>

#include "attention/cuda/layout.h"
#include "attention/cuda/variant.h"
#include "jit/compile.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// Writes the unit of a pass: its kernels, after `program_text`.
using SourceOf = jit::Source (*)(const Program&, const Variant&, const runtime::DeviceInfo&);

Layout layout_for(const Program& program, const Variant& variant);

// The name of a pass's kernel, as profilers show it.
const char* kernel_name(Pass pass);

// `struct Rendered`, with keel_attention_tables and keel_attention_scatter if it needs them.
std::string program_text(const Program& program, const Variant& variant);

jit::Source classify_source(const Program& program, const Variant& variant,
                            const runtime::DeviceInfo& device);

// Adds ExactSums to floats.
jit::Source round_source(const runtime::DeviceInfo& device);

// Copies between any two layouts.
jit::Source copy_source(DType dtype, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
