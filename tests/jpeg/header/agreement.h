// Holds the parser to libjpeg-turbo's reading of the same bytes.
#pragma once

#include <optional>
#include <string>

#include "keel/jpeg.h"

namespace keel::jpeg {

// Small enough for any file to be quick.
inline constexpr Limits kSmallLimits{.pixels = 1 << 14, .scans = 32};

// The parser may refuse only what the library refuses. What it calls regular, the library must
// accept, with the same tables and offsets. Returns the first breach.
std::optional<std::string> disagreement_with_libjpeg(File file);

}  // namespace keel::jpeg
