// The translation units that NVRTC compiles.
#pragma once

#include "attention/sm90/layout.h"
#include "attention/sm90/plan.h"
#include "jit/compile.h"

namespace keel::attention::sm90 {

Layout layout_for(const Program& program, const Variant& variant);

// The name of a pass's kernel, as profilers show it.
const char* kernel_name(Pass pass);

// A pass's kernel, with keel_attention_tables if the layout has tables, and keel_attention_prepare
// for the backward pass.
jit::Source program_source(const Program& program, const Layout& layout, const Variant& variant);

// keel_attention_finish and keel_attention_copy.
jit::Source support_source(DType dtype, int head_dim);

}  // namespace keel::attention::sm90
