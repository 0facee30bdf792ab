// The ways in which a file loses pixels, in the words of its error.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "jpeg/header.h"
#include "keel/jpeg.h"

namespace keel::jpeg {

inline constexpr std::string_view kEndsEarly =
    "it is cut off or damaged: its image data ends before the image does";
inline constexpr std::string_view kBadCode = "it is damaged: its image data has an invalid code";
inline constexpr std::string_view kHole =
    "it is damaged: zeros have replaced a part of its image data";
inline constexpr std::string_view kBadRestart =
    "it is damaged: a restart marker is missing or out of order";

std::string cut_off_cause(File file);

// Throws BadFile, and names the option that would return the rest.
[[noreturn]] void refuse_loss(std::string_view cause);

// A broken download or a crash leaves a file of the full size that ends in zeros, which are valid
// codes. So where there is no end marker, only this many zeros at the end count as data.
inline constexpr size_t kTrustedZeros = 2;

size_t trailing_zeros(File bytes);

File without_zero_fill(File file);

// Whether zero bits are the code of blocks with no detail, so that a sound scan may hold long runs.
bool zeros_are_flat(const Scan& scan);

// In any other scan, a long run of zeros is a sector that was never written, or padding. Returns
// where the first one starts, or the size. It finds every run of 512 bytes, and reads few bytes.
size_t find_hole(File data);

}  // namespace keel::jpeg
