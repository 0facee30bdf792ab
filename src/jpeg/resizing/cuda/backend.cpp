#include "jpeg/resizing/cuda/backend.h"

#include <fmt/format.h>

#include <cstring>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"
#include "runtime/transfer.h"

namespace keel::jpeg::resizing::cuda {
namespace {

int64_t blocks_for(const Arguments& arguments, int64_t images) {
  return images * arguments.height * ceil_div(arguments.width, kBlockThreads);
}

}  // namespace

std::optional<std::string> why_not(const Arguments& arguments, int64_t images,
                                   const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_no_tensor_cores(device)) return reason;
  if (const int64_t blocks = blocks_for(arguments, images); blocks > runtime::kMostBlocks) {
    return fmt::format("a batch must have under 2^31 runs of {} pixels, got {}", kBlockThreads,
                       blocks);
  }
  return std::nullopt;
}

jit::Source source(Variant variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_jpeg_resize", "jpeg/resizing/cuda", "resize", "kBlockThreads", "Arguments",
      fmt::format("resize<{}, {}>", jit::device_type(variant.dtype), variant.is_cubic), device);
}

void resize(Arguments arguments, int64_t images, Variant variant, int device,
            const Context& context) {
  const runtime::CallStream stream(device, context);
  runtime::require_no_capture("resize", stream);
  const auto kernel = jit::kernel_of<source>(variant, device);

  const int64_t bytes = checked_product({images, sizeof(Region)});
  void* regions = stream.allocate(bytes);
  const runtime::PinnedBuffer staging(bytes, stream);
  std::memcpy(staging.data(), arguments.regions, bytes);
  runtime::copy_to_device(regions, staging.data(), bytes, stream);
  arguments.regions = static_cast<const Region*>(regions);
  kernel.launch({static_cast<unsigned>(blocks_for(arguments, images)), kBlockThreads}, stream,
                &arguments);
}

}  // namespace keel::jpeg::resizing::cuda
