#pragma once

#include <cstdint>

#include "jit/compile.h"
#include "jpeg/resizing/arguments.h"
#include "keel/context.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"

namespace keel::jpeg::resizing::cuda {

jit::Source source(DType dtype, const runtime::DeviceInfo& device);

// `arguments.regions` is in host memory.
void resize(Arguments arguments, int64_t images, DType dtype, int device, const Context& context);

}  // namespace keel::jpeg::resizing::cuda
