// Decoding for a caller that needs only a part of each image.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "keel/jpeg.h"

namespace keel::jpeg {

// As AllocateImage. A back end may make more of an image than was asked for, so `box` says where
// the file's box lies in the part that has this shape.
using AllocatePart = std::function<uint8_t*(size_t index, const Shape& shape, const Box& box)>;

// As `decode`, but not on an AMD GPU. Damage is an error wherever in the file it lies.
std::vector<Outcome> decode_boxes(std::span<const File> files, std::span<const Box> boxes,
                                  const Options& options, const AllocatePart& allocate,
                                  const Context& context);

}  // namespace keel::jpeg
