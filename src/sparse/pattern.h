// Which weights have a place in a packed weight. NVRTC compiles this too.
#pragma once

namespace keel::sparse {

// A bit for each of the eight columns that a byte of `meta` describes. A zero nibble reads as
// positions 0 and 1.
constexpr unsigned kept_columns(unsigned byte) {
  const auto of_group = [](unsigned nibble) {
    return nibble == 0 ? 0b0011U : 1U << nibble % 4 | 1U << nibble / 4;
  };
  return of_group(byte % 16) | of_group(byte / 16) << 4;
}

}  // namespace keel::sparse
