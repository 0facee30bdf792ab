// The inner loop of unstuffing, in vectors.
#pragma once

#include <cstdint>

#include "keel/jpeg.h"

namespace keel::jpeg::cuda {

inline constexpr uint8_t kEscape = 0xff;

// Copies `data` without its stuffed zeros, up to its end or the first escape that has none, and
// moves both sides on. `stream` has room for all of `data`.
void copy_data(File& data, uint8_t*& stream);

}  // namespace keel::jpeg::cuda
