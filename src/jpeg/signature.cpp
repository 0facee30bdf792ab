#include "jpeg/signature.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>

namespace keel::jpeg {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  std::string_view kind;
  size_t offset = 0;
};

// What turns up under the name .jpg in scraped data sets.
constexpr Signature kSignatures[] = {
    {"\x89PNG", "a PNG file"},
    {"GIF8", "a GIF file"},
    {"WEBP", "a WebP file", 8},
    {"ftypavi", "an AVIF file", 4},
    {"ftyphei", "a HEIF file", 4},
    {"ftypmif1", "a HEIF file", 4},
    {"ftyp", "an MP4 or QuickTime file", 4},
    {"jP  ", "a JPEG 2000 file", 4},
    {"\xFF\x4F\xFF\x51", "a JPEG 2000 file"},
    {"JXL ", "a JPEG XL file", 4},
    {"\xFF\x0A", "a JPEG XL file"},
    {"II*\0"sv, "a TIFF file"},
    {"MM\0*"sv, "a TIFF file"},
    {"BM", "a BMP file"},
    {"%PDF", "a PDF file"},
    {"PK\x03\x04", "a ZIP archive"},
    {"\x1F\x8B", "a gzip archive"},
    {"version https://git-lfs", "a Git LFS pointer"},
    {"/9j/", "Base64 text"},
    {"data:", "a data URL"},
};

bool is_markup(std::string_view text) {
  const size_t first = text.find_first_not_of("\xEF\xBB\xBF \t\r\n");  // A byte order mark too.
  return first != std::string_view::npos && text[first] == '<';
}

}  // namespace

std::string describe_other_file(std::span<const uint8_t> file) {
  if (file.empty()) return "it is empty";
  const std::string_view text = as_text(file);
  for (const auto& [bytes, kind, offset] : kSignatures) {
    if (text.substr(std::min(offset, text.size())).starts_with(bytes)) {
      return fmt::format("it is {}, not a JPEG file", kind);
    }
  }
  if (is_markup(text)) return "it is HTML or XML text, not a JPEG file";
  std::string start;
  for (const uint8_t byte : file.first(std::min<size_t>(file.size(), 4))) {
    start += fmt::format(" {:02X}", byte);
  }
  return fmt::format("it is not a JPEG file: it starts with{}, not FF D8", start);
}

}  // namespace keel::jpeg
