// How a regular file's components, MCUs and blocks are laid out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "jpeg/cuda/arguments.h"
#include "jpeg/decoder.h"

namespace keel::jpeg::cuda {

struct Size {
  int width;
  int height;

  int64_t area() const { return int64_t{width} * height; }
};

inline Size finest_sampling(const Header& header) {
  Size finest{1, 1};
  for (const Component& component : header.components) {
    finest = {std::max(finest.width, component.horizontal),
              std::max(finest.height, component.vertical)};
  }
  return finest;
}

inline Size covering(Size size, Size step) {
  return {static_cast<int>(ceil_div(size.width, step.width)),
          static_cast<int>(ceil_div(size.height, step.height))};
}

inline Size samples_of(const Header& header, const Component& component) {
  return covering({header.width * component.horizontal, header.height * component.vertical},
                  finest_sampling(header));
}

// A scan of one component goes block by block, whatever its sampling factors.
inline Size blocks_in_mcu(const Scan& scan, const Component& component) {
  return scan.components.size() == 1 ? Size{1, 1} : Size{component.horizontal, component.vertical};
}

inline Size mcus_of(const Header& header, const Scan& scan) {
  const Component& first = header.components[scan.components.front().index];
  return covering(covering(samples_of(header, first), {8, 8}), blocks_in_mcu(scan, first));
}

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
