// rocJPEG's parser checks no bounds and knows few markers, and it drops the last chroma row and
// column of an odd size. So it reads a copy of each file, with a header written here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jpeg/decoder.h"

namespace keel::jpeg::rocjpeg {

// Why the tables of a plain file cannot be written as a baseline file's.
std::optional<std::string> why_not_baseline(const Header& header);

// The same scan in a baseline file with no other markers than it needs. The size is rounded up to
// whole chroma samples, which the scan's blocks already cover.
std::vector<uint8_t> rewrite(const Job& job);

}  // namespace keel::jpeg::rocjpeg
