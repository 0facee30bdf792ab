// How the kernels get from a file's components to its image.
#pragma once

#include "jpeg/cuda/arguments.h"
#include "jpeg/decoder.h"
#include "jpeg/geometry.h"

namespace keel::jpeg::cuda {

// libjpeg-turbo filters only where it doubles, and doubles only rows of more than two samples.
inline Upsampling upsampling_of(const Header& header, const Component& component) {
  const Size finest = finest_sampling(header);
  const int horizontal = finest.width / component.horizontal;
  const int vertical = finest.height / component.vertical;
  const bool smooth =
      vertical <= 2 &&
      (horizontal == 1 || (horizontal == 2 && samples_of(header, component).width > 2));
  return {horizontal, vertical, smooth};
}

inline Conversion conversion_of(const Job& job) {
  const ColorSpace space = job.header.color_space;
  if (job.shape.channels == 1) {
    return space == ColorSpace::kRgb ? Conversion::kRgbToGray : Conversion::kGray;
  }
  if (space == ColorSpace::kGray) return Conversion::kGrayToRgb;
  return space == ColorSpace::kRgb ? Conversion::kRgb : Conversion::kYCbCrToRgb;
}

// The first so many components make the image.
inline int components_used(Conversion conversion) {
  return conversion == Conversion::kGray || conversion == Conversion::kGrayToRgb ? 1 : 3;
}

}  // namespace keel::jpeg::cuda
