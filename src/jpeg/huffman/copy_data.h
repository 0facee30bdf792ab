// Copies entropy-coded data without its stuffed bytes, in vectors.
#pragma once

#include <cstdint>

#include "keel/jpeg.h"

namespace keel::jpeg {

// No marker has this code. It stands for the end of a file.
inline constexpr int kNoMarker = 0;

// Copies `data` up to its next marker, moves both sides past what it has read, and returns the
// marker. `stream` has room for all of `data`.
int copy_to_marker(File& data, uint8_t*& stream);

}  // namespace keel::jpeg
