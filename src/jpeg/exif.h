// The one thing that decoding needs from EXIF.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace keel::jpeg {

// From the body of an APP1 segment. Nothing if that is not EXIF, and 1 if it is but has no sound
// orientation.
std::optional<int> exif_orientation(std::span<const uint8_t> segment);

}  // namespace keel::jpeg
