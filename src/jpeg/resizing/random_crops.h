// Crops that are distributed as those of torchvision's RandomResizedCrop.
#pragma once

#include <array>
#include <cstdint>

#include "keel/jpeg.h"

namespace keel::jpeg::resizing {

// Each has the least value and the greatest.
struct CropRanges {
  std::array<double, 2> scale;  // Of the image's area.
  std::array<double, 2> ratio;  // Of the crop's width to its height.
};

// The image is not empty. The same seed gives the same crop with any standard library.
Box random_crop(int64_t height, int64_t width, const CropRanges& ranges, uint64_t seed);

}  // namespace keel::jpeg::resizing
