// Where EXIF's eight orientations put a pixel.
#pragma once

#include <cstdint>

namespace keel::jpeg {

constexpr bool is_transposed(int orientation) { return orientation >= 5; }

// The file's pixel (x, y) goes to origin + x * x_step + y * y_step in a plane of the image.
struct Placement {
  int64_t origin;
  int64_t x_step;
  int64_t y_step;
};

// `width` and `height` are the file's.
constexpr Placement placement_of(int orientation, int64_t width, int64_t height) {
  Placement placement =
      is_transposed(orientation) ? Placement{0, height, 1} : Placement{0, 1, width};
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) {
    placement.origin += (width - 1) * placement.x_step;
    placement.x_step = -placement.x_step;
  }
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) {
    placement.origin += (height - 1) * placement.y_step;
    placement.y_step = -placement.y_step;
  }
  return placement;
}

}  // namespace keel::jpeg
