#include "jpeg/exif.h"

#include <cstddef>
#include <string_view>

#include "jpeg/signature.h"

namespace keel::jpeg {
namespace {

using namespace std::string_view_literals;

constexpr size_t kTiffOffset = 6;  // Past "Exif" and two bytes of padding.
constexpr uint32_t kOrientationTag = 0x0112;
constexpr uint32_t kLongType = 4;
constexpr uint64_t kEntryBytes = 12;

struct Tiff {
  std::span<const uint8_t> bytes;
  bool big_endian;

  // Zero beyond the end, which is no tag of ours and no orientation.
  uint32_t number(uint64_t offset, size_t size) const {
    if (offset + size > bytes.size()) return 0;
    uint32_t value = 0;
    for (size_t i = 0; i < size; ++i) {
      value = value << 8 | bytes[offset + (big_endian ? i : size - 1 - i)];
    }
    return value;
  }
};

}  // namespace

std::optional<int> exif_orientation(std::span<const uint8_t> segment) {
  if (segment.size() < kTiffOffset || !starts_with(segment, "Exif\0"sv)) return std::nullopt;
  const auto bytes = segment.subspan(kTiffOffset);
  const Tiff tiff{bytes, starts_with(bytes, "MM\0*"sv)};
  if (!tiff.big_endian && !starts_with(bytes, "II*\0"sv)) return 1;

  const uint64_t directory = tiff.number(4, 4);
  const uint64_t end = directory + 2 + kEntryBytes * tiff.number(directory, 2);
  for (uint64_t entry = directory + 2; entry < end && entry < bytes.size(); entry += kEntryBytes) {
    if (tiff.number(entry, 2) != kOrientationTag) continue;
    const uint32_t value = tiff.number(entry + 8, tiff.number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

}  // namespace keel::jpeg
