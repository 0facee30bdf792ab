#include "jpeg/resizing/cuda/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"
#include "runtime/transfer.h"

namespace keel::jpeg::resizing::cuda {
namespace {

int64_t blocks_for(const Arguments& arguments, int64_t images, int64_t band_rows = 1) {
  return images * ceil_div(arguments.height, band_rows) * ceil_div(arguments.width, kBlockThreads);
}

// The rows of a band share the divisions that find their columns. Bands are as high as they can be
// while there are enough blocks to fill the GPU evenly.
unsigned choose_band_rows(const Arguments& arguments, int64_t images, int multiprocessors) {
  constexpr int64_t kBlocksPerMultiprocessor = 48;
  const int64_t rows = blocks_for(arguments, images) / (kBlocksPerMultiprocessor * multiprocessors);
  return std::clamp<int64_t>(rows, 1, 8);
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
  arguments.band_rows = choose_band_rows(arguments, images, stream.info().multiprocessors);
  const auto blocks = static_cast<unsigned>(blocks_for(arguments, images, arguments.band_rows));
  kernel.launch({blocks, kBlockThreads}, stream, &arguments);
}

}  // namespace keel::jpeg::resizing::cuda
