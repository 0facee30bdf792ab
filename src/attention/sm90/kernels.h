// Kernels ready to launch. The first call for each compiles it, or reads it from the kernel cache.
#pragma once

#include <memory>

#include "attention/sm90/layout.h"
#include "attention/sm90/plan.h"
#include "runtime/launch.h"

namespace keel::attention::sm90 {

struct ProgramKernels {
  Layout layout;
  runtime::Kernel pass;
  runtime::Kernel fill_tables;       // Only if the layout has tables.
  runtime::Kernel prepare_backward;  // Only for that pass.
  runtime::Kernel scatter_sums;      // Only there, and if the layout has tables of sums.
  runtime::Kernel query_gradient;    // Only there, and in float32.
};

struct SupportKernels {
  runtime::Kernel finish_backward;
  runtime::Kernel copy;
};

std::shared_ptr<const ProgramKernels> program_kernels(const std::shared_ptr<const Program>& program,
                                                      const Variant& variant, int device);

// Readies the kernels of both passes, on two threads, unless the forward pass has its own already.
void compile_together(const std::shared_ptr<const Program>& program, const Variant& forward,
                      const Variant& backward, int device);

SupportKernels support_kernels(const Variant& variant, int device);

}  // namespace keel::attention::sm90
