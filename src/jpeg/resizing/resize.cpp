// The public function: validate, then hand the call to the back end of the batch's device.
#include "keel/resize.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/argument.h"
#include "base/backend.h"
#include "jpeg/resizing/arguments.h"
#include "jpeg/resizing/axis.h"
#include "jpeg/resizing/batch.h"
#include "jpeg/resizing/cpu/backend.h"

#if KEEL_WITH_CUDA
#include "jpeg/resizing/cuda/backend.h"
#include "runtime/device_info.h"
#endif

namespace keel::jpeg {
namespace {

using resizing::kChannels;

constexpr std::string_view kOp = "resize";

bool lies_within(int64_t start, int64_t size, int64_t side) {
  return start >= 0 && size > 0 && size <= side - start;
}

resizing::Region region_of(const Crop& crop, int number, Device device) {
  const Argument image(kOp, "image", crop.image, number);
  image.has_dimensions(3, "[3, height, width]").has_dtype(DType::kUInt8).is_on(device);
  const int64_t height = image.sizes()[1];
  const int64_t width = image.sizes()[2];
  image.has_shape({kChannels, height, width}).is_contiguous();
  if (std::max(height, width) > resizing::kMaxSources) {
    image.reject("have sides of at most {}, got shape {}", resizing::kMaxSources, image.sizes());
  }
  if (!lies_within(crop.top, crop.height, height) || !lies_within(crop.left, crop.width, width)) {
    image.reject("contain its crop, got shape {} and (top, left, height, width) = ({}, {}, {}, {})",
                 image.sizes(), crop.top, crop.left, crop.height, crop.width);
  }
  return {.corner = static_cast<const uint8_t*>(crop.image.data) + crop.top * width + crop.left,
          .plane_stride = height * width,
          .row_stride = width,
          .height = static_cast<unsigned>(crop.height),
          .width = static_cast<unsigned>(crop.width),
          .flip = crop.flip};
}

}  // namespace

void resize(std::span<const Crop> crops, const Normalization& normalization,
            const TensorView& batch, const Context& context, Interpolation interpolation) {
  resizing::check_batch(kOp, batch, std::ssize(crops));
  std::vector<resizing::Region> regions;
  regions.reserve(crops.size());
  for (const Crop& crop : crops) {
    regions.push_back(region_of(crop, static_cast<int>(regions.size()), batch.device));
  }
  if (batch.numel() == 0) return;

  const auto& [scale, shift] = normalization;
  const resizing::Arguments arguments{.regions = regions.data(),
                                      .batch = batch.data,
                                      .height = static_cast<unsigned>(batch.sizes[2]),
                                      .width = static_cast<unsigned>(batch.sizes[3]),
                                      .has_channels_last = resizing::has_channels_last(batch),
                                      .scale = {scale[0], scale[1], scale[2]},
                                      .shift = {shift[0], shift[1], shift[2]}};
  const bool is_cubic = interpolation == Interpolation::kBicubic;
  if (batch.device.kind == Device::Kind::kCpu) {
    resizing::cpu::resize(arguments, std::ssize(crops), {batch.dtype, is_cubic}, context);
    return;
  }
#if KEEL_WITH_CUDA
  const runtime::DeviceInfo& gpu = runtime::device_info(batch.device.index);
  require_backend(kOp, "GPU", resizing::cuda::why_not(arguments, std::ssize(crops), gpu));
  resizing::cuda::resize(arguments, std::ssize(crops), {batch.dtype, is_cubic}, batch.device.index,
                         context);
#else
  reject_without_cuda(kOp, batch.device);
#endif
}

}  // namespace keel::jpeg
