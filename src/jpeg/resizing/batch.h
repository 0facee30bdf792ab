// What a batch of resized images must be.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "base/argument.h"
#include "jpeg/resizing/arguments.h"
#include "jpeg/resizing/axis.h"

namespace keel::jpeg::resizing {

// False for a batch of single pixels, which is contiguous too.
inline bool has_channels_last(const TensorView& batch) {
  const int64_t width = batch.sizes[3];
  const int64_t pixels = batch.sizes[2] * width;
  const std::array strides{kChannels * pixels, int64_t{1}, kChannels * width, int64_t{kChannels}};
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (batch.sizes[dim] != 1 && batch.strides[dim] != strides[dim]) return false;
  }
  return pixels > 1;
}

inline void check_batch(std::string_view op, const TensorView& batch, int64_t images) {
  static constexpr std::array kTypes{DType::kUInt8, DType::kFloat32, DType::kBFloat16,
                                     DType::kFloat16};
  const Argument checked(op, "batch", batch);
  checked.has_dimensions(4, "[crops, 3, height, width]").has_dtype_in(kTypes);
  checked.has_shape({images, kChannels, batch.sizes[2], batch.sizes[3]});
  if (std::max(batch.sizes[2], batch.sizes[3]) > kMaxTargets) {
    checked.reject("have sides of at most {}, got shape {}", kMaxTargets, checked.sizes());
  }
  if (!has_channels_last(batch)) checked.is_contiguous();
}

}  // namespace keel::jpeg::resizing
