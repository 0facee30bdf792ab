// From images or files of any sizes to one batch for a model. See docs/reference/jpeg.md.
//
// Wrong arguments throw std::invalid_argument.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "keel/context.h"
#include "keel/jpeg.h"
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

// Both are antialiased. Bicubic values are held to the range from 0 to 255.
enum class Interpolation : uint8_t { kBilinear, kBicubic };

// Resizes each crop in float32, and rounds once. `batch` is [crops, 3, height, width] of uint8,
// float32, bfloat16 or float16, with sides of at most 16,384, on the images' device. It is
// contiguous, or has its channels last. On a GPU the call cannot be captured in
// a graph.
void resize(std::span<const Crop> crops, const Normalization& normalization,
            const TensorView& batch, const Context& context,
            Interpolation interpolation = Interpolation::kBilinear);

// A rectangle within a file's image, after any orientation.
struct FileCrop {
  Box box;
  bool flip = false;
};

// `decode` to RGB and then `resize`, with a crop for each file. Only the crops are decoded, except
// by nvJPEG. The CPU holds one on each thread, and a GPU holds them all in scratch memory. A bad
// file's place in the batch is zero.
std::vector<Outcome> decode_resized(std::span<const File> files, std::span<const FileCrop> crops,
                                    const Options& options, const Normalization& normalization,
                                    const TensorView& batch, const Context& context,
                                    Interpolation interpolation = Interpolation::kBilinear);

}  // namespace keel::jpeg
