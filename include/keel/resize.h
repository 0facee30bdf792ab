// From decoded images of any sizes to one batch for a model. See docs/reference/jpeg.md.
//
// Wrong arguments throw std::invalid_argument.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::jpeg {

// A rectangle within an image.
struct Crop {
  TensorView image;  // Contiguous uint8 [3, height, width], with sides of at most 65,535.
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
  bool flip = false;  // From left to right.
};

// Each channel's values become `value * scale + shift`.
struct Normalization {
  std::array<float, 3> scale{1, 1, 1};
  std::array<float, 3> shift{};
};

// Resizes each crop with an antialiased bilinear filter, in float32, and rounds once. `batch` is a
// contiguous [crops, 3, height, width] of uint8, float32, bfloat16 or float16, with sides of at
// most 16,384, on the images' device. On a GPU it cannot be captured in a graph.
void resize(std::span<const Crop> crops, const Normalization& normalization,
            const TensorView& batch, const Context& context);

}  // namespace keel::jpeg
