// Decoding for a caller that needs only a part of each image.
#pragma once

#include <span>
#include <vector>

#include "keel/jpeg.h"

namespace keel::jpeg {

// As `decode`, but not on an AMD GPU. `allocate` is asked for the shape of the file's box if the
// back end decodes only that, and otherwise for the whole image. Damage is an error wherever in the
// file it lies.
std::vector<Outcome> decode_boxes(std::span<const File> files, std::span<const Box> boxes,
                                  const Options& options, const AllocateImage& allocate,
                                  const Context& context);

}  // namespace keel::jpeg
