// Arithmetic on counts and places. The host can run it too.
#pragma once

#include "device/basics.cuh"

namespace keel::device {

// In the arguments' own types, since a kernel pays for width and for a sign. The sum must fit.
template <class Count, class Step>
KEEL_DEVICE constexpr auto ceil_div(Count count, Step step) {
  return (count + step - 1) / step;
}

KEEL_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

struct GridPlace {
  int row;
  int column;
};

// Numbers a grid band after band of `band_rows` rows, and each band column after column. Blocks
// that run together then share a few rows and a few columns, whose operands stay in L2.
KEEL_DEVICE GridPlace place_in_bands(u32 number, int rows, int columns, int band_rows) {
  const u32 band_size = band_rows * columns;
  const int first_row = number / band_size * band_rows;
  const u32 height = min(band_rows, rows - first_row);
  const u32 in_band = number % band_size;
  return {first_row + int(in_band % height), int(in_band / height)};
}

}  // namespace keel::device
