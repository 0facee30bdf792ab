// What the back ends on vendors' libraries share. docs/reference/jpeg-vendors.md describes both.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/shared_library.h"
#include "jpeg/decoder.h"

namespace keel::jpeg {

// Opens the file that the environment variable names, or else the first candidate that loads.
// Throws with `need` and the loader's reasons.
SharedLibrary open_vendor_library(const char* variable, const SharedLibrary::Names& candidates,
                                  std::string_view need);

// Hardware decodes a damaged file without a word, so it gets only the plainest: 8-bit grey or YCbCr
// with full-size luma and two like chroma planes, in one scan that runs to the end of the image.
std::optional<std::string> why_not_plain(const Job& job);

// Nor does it see damage within the scan. This reads every code of a plain file on the host, unless
// the job may be partial. Returns the cause of a loss.
std::optional<std::string> find_loss(const Job& job);

// From a job's first scan up to the end-of-image marker. Nothing if another marker than the next
// restart comes first, or none at all.
std::optional<File> entropy_coded_data(const Job& job);

// Each vendor's `Image` for contiguous planes that start at `pixels`.
template <class Image>
Image planar_image(uint8_t* pixels, const Shape& shape) {
  Image image;
  for (int plane = 0; plane < shape.channels; ++plane) {
    image.planes[plane] = pixels + int64_t{shape.height} * shape.width * plane;
    image.pitches[plane] = shape.width;
  }
  return image;
}

// These libraries fail a whole batch for one file. Halves the batch until each such file stands
// alone. `decode(items)` returns the cause of a failure, and `give_up(item, cause)` is told it.
template <class Item>
void isolate_failures(std::span<Item> items, const auto& decode, const auto& give_up) {
  if (items.empty()) return;
  const std::optional<std::string> cause = decode(items);
  if (!cause) return;
  if (items.size() == 1) return give_up(items.front(), *cause);
  isolate_failures(items.first(items.size() / 2), decode, give_up);
  isolate_failures(items.subspan(items.size() / 2), decode, give_up);
}

}  // namespace keel::jpeg
