// Kernels ready to launch. The first call for each compiles it, or reads it from the kernel cache.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "attention/cuda/source.h"
#include "runtime/launch.h"

namespace keel::attention::cuda {

// A kernel that the pass's unit does not define is null.
struct ProgramKernels {
  Layout layout;
  runtime::Kernel pass;
  runtime::Kernel fill_tables;
  runtime::Kernel coarsen;
  runtime::Kernel prepare_backward;
  runtime::Kernel scatter_sums;
  runtime::Kernel query_gradient;
  runtime::Kernel finish_backward;
};

// A variant has only one `source_of` on a device.
std::shared_ptr<const ProgramKernels> program_kernels(SourceOf source_of,
                                                      const std::shared_ptr<const Program>& program,
                                                      const Variant& variant, int device);

bool is_compiled(const std::shared_ptr<const Program>& program, const Variant& variant, int device);

// Readies the kernels of all the variants, each on its own thread, while this one does `meanwhile`.
// An error is left for the call that needs the kernel to meet again.
void compile_together(
    SourceOf source_of, const std::shared_ptr<const Program>& program,
    std::span<const Variant> variants, int device, const std::function<void()>& meanwhile = [] {});

}  // namespace keel::attention::cuda
