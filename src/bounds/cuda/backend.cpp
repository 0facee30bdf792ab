#include "bounds/cuda/backend.h"

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"

namespace keel::bounds::cuda {

void check(Arguments arguments, Device device, const Context& context) {
  const runtime::CallStream stream(device.index, context);
  arguments.faults = runtime::fault_log(device.index, arguments.fault.op);
  const auto blocks = static_cast<unsigned>(ceil_div(arguments.count, kThreads));
  jit::launch<source>(std::monostate{}, {blocks, kThreads}, stream, &arguments);
}

jit::Source source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_bounds", "bounds/cuda", "bounds", "kThreads", "Arguments",
                            "check_bounds", device);
}

}  // namespace keel::bounds::cuda
