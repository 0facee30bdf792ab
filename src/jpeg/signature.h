// Knowing a file by its first bytes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace keel::jpeg {

inline std::string_view as_text(std::span<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline bool starts_with(std::span<const uint8_t> bytes, std::string_view prefix) {
  return as_text(bytes).starts_with(prefix);
}

// What a file that does not start as a JPEG file is, as in "it is a PNG file, not a JPEG file".
std::string describe_other_file(std::span<const uint8_t> file);

}  // namespace keel::jpeg
