// How a regular file's components, MCUs and blocks are laid out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "jpeg/header.h"

namespace keel::jpeg {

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

inline int64_t intervals_of(const Header& header, const Scan& scan) {
  if (scan.restart_interval == 0) return 1;
  return ceil_div(mcus_of(header, scan).area(), scan.restart_interval);
}

}  // namespace keel::jpeg
