// Copies entropy-coded data without its stuffed bytes, in vectors.
#pragma once

#include <cstdint>

#include "keel/jpeg.h"

namespace keel::jpeg {

// No marker has this code. It stands for the end of a file.
inline constexpr int kNoMarker = 0;

struct Copied {
  int marker = kNoMarker;
  bool saw_zeros = false;  // A long run of them. Without any, there is no hole to look for.
};

inline constexpr size_t kMostBeyondEnough = 256;

// Copies `data` up to its next marker, and moves both sides past what it has read. `stream` has
// room for all of `data`. It may pause, with no marker, once it has read `enough` bytes, so room
// for kMostBeyondEnough more than that will also do.
Copied copy_to_marker(File& data, uint8_t*& stream, size_t enough = SIZE_MAX);

}  // namespace keel::jpeg
