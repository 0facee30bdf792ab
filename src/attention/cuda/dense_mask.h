// The states of a dense mask's blocks, on any GPU.
#pragma once

#include "attention/dense_mask_arguments.h"
#include "jit/compile.h"
#include "keel/context.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

jit::Source dense_mask_source(int element_bytes, const runtime::DeviceInfo& device);

// There is at least one block.
void read_dense_mask(const DenseMaskArguments& mask, int element_bytes, int device,
                     const Context& context);

}  // namespace keel::attention::cuda
