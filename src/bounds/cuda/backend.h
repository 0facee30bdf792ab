// Checks bounds on a GPU, without waiting for it.
#pragma once

#include <variant>

#include "bounds/cuda/arguments.h"
#include "jit/compile.h"
#include "keel/context.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"

namespace keel::bounds::cuda {

void check(Arguments arguments, Device device, const Context& context);

jit::Source source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

}  // namespace keel::bounds::cuda
