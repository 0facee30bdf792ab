#include "jpeg/resizing/cuda/backend.h"

#include <fmt/format.h>

#include <cstring>
#include <limits>

#include "base/arithmetic.h"
#include "base/backend.h"
#include "base/error.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"
#include "runtime/transfer.h"

namespace keel::jpeg::resizing::cuda {

jit::Source source(DType dtype, const runtime::DeviceInfo& device) {
  require_backend("resize", "GPU", runtime::why_no_tensor_cores(device));
  return jit::kernel_source("keel_jpeg_resize", "jpeg/resizing/cuda", "resize", "kBlockThreads",
                            "Arguments", fmt::format("resize<{}>", jit::device_type(dtype)),
                            device);
}

void resize(Arguments arguments, int64_t images, DType dtype, int device, const Context& context) {
  const int64_t blocks = images * arguments.height * ceil_div(arguments.width, kBlockThreads);
  require(blocks <= std::numeric_limits<int>::max(),
          "resize: a batch must have under 2^31 runs of {} pixels, got {}", kBlockThreads, blocks);
  const runtime::CallStream stream(device, context);
  runtime::require_no_capture("resize", stream);
  const auto kernel = jit::kernel_of<source>(dtype, device);

  const int64_t bytes = checked_product({images, sizeof(Region)});
  void* regions = stream.allocate(bytes);
  const runtime::PinnedBuffer staging(bytes, stream);
  std::memcpy(staging.data(), arguments.regions, bytes);
  runtime::copy_to_device(regions, staging.data(), bytes, stream);
  arguments.regions = static_cast<const Region*>(regions);
  kernel.launch({static_cast<unsigned>(blocks), kBlockThreads}, stream, &arguments);
}

}  // namespace keel::jpeg::resizing::cuda
