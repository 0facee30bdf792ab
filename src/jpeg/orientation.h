// Where EXIF's eight orientations put a pixel.
#pragma once

#include <cstdint>

#include "keel/jpeg.h"

namespace keel::jpeg {

constexpr bool is_transposed(int orientation) { return orientation >= 5; }

// Whether the file's columns, or its rows, come in the opposite order in the image.
constexpr bool reverses_x(int orientation) {
  return orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
}
constexpr bool reverses_y(int orientation) {
  return orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
}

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
  if (reverses_x(orientation)) {
    placement.origin += (width - 1) * placement.x_step;
    placement.x_step = -placement.x_step;
  }
  if (reverses_y(orientation)) {
    placement.origin += (height - 1) * placement.y_step;
    placement.y_step = -placement.y_step;
  }
  return placement;
}

// The pixels of a file of that width and height that make `box` of its image.
constexpr Box window_of(Box box, int orientation, int64_t width, int64_t height) {
  if (is_transposed(orientation)) box = {box.left, box.top, box.width, box.height};
  if (reverses_x(orientation)) box.left = width - box.left - box.width;
  if (reverses_y(orientation)) box.top = height - box.top - box.height;
  return box;
}

// The inverse of `window_of`.
constexpr Box box_of(Box window, int orientation, int64_t width, int64_t height) {
  if (reverses_x(orientation)) window.left = width - window.left - window.width;
  if (reverses_y(orientation)) window.top = height - window.top - window.height;
  if (is_transposed(orientation)) return {window.left, window.top, window.width, window.height};
  return window;
}

}  // namespace keel::jpeg
