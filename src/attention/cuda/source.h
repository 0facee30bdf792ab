// The parts of the translation units for NVRTC that do not depend on the back end.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "attention/cuda/layout.h"
#include "attention/cuda/variant.h"
#include "jit/compile.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// The kernels that a pass's unit may have besides its own.
inline constexpr const char* kTablesKernel = "keel_attention_tables";
inline constexpr const char* kCoarsenKernel = "keel_attention_coarsen";
inline constexpr const char* kPrepareKernel = "keel_attention_prepare";
inline constexpr const char* kScatterKernel = "keel_attention_scatter";
inline constexpr const char* kQueryGradientKernel = "keel_attention_query_gradient";
inline constexpr const char* kFinishKernel = "keel_attention_finish";

// Writes the unit of a pass: its kernels, after `program_text`.
using SourceOf = jit::Source (*)(const Program&, const Variant&, const runtime::DeviceInfo&);

Layout layout_for(const Program& program, const Variant& variant);

// The name of a pass's kernel, as profilers show it.
const char* kernel_name(Pass pass);

// Template arguments, as in "OperandTypes<Float16, Float16, 192, 128>" and "Features{true, false,
// false}".
std::string operands_of(const Variant& variant);
std::string features_of(const Variant& variant);

// A statement that runs `call` for each `item` of a block.
std::string for_each_item(const Variant& variant, std::string_view call);

// `struct Rendered`, with kTablesKernel, kCoarsenKernel and kScatterKernel if it needs them.
std::string program_text(const Program& program, const Variant& variant);

jit::Source classify_source(const Program& program, const Variant& variant,
                            const runtime::DeviceInfo& device);

// Adds ExactSums to floats.
jit::Source round_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

// Copies between any two layouts.
jit::Source copy_source(DType dtype, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
