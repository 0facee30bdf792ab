// Small JPEG files from libjpeg-turbo's encoder, and ways to tamper with them.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "keel/jpeg.h"

namespace keel::jpeg::examples {

enum class Colors { kGray, kYCbCr, kRgb, kCmyk, kYcck };
enum class Scans { kOne, kOneForEachComponent, kProgressive, kLossless };

struct Recipe {
  Colors colors = Colors::kYCbCr;
  Scans scans = Scans::kOne;
  int width = 24;
  int height = 17;
  int restart_interval = 0;
  int quality = 75;  // A low one needs 16-bit quantisation tables.
  bool optimizes_tables = false;
  std::function<int(int x, int y)> grey_level = {};  // By default the picture is busy.
};

// Files are strings, which are easy to search and splice.
std::string encode(const Recipe& recipe = {});

// One of each kind.
std::vector<std::string> assortment();

inline File bytes_of(std::string_view file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

std::string segment(int marker, std::string_view body);

// The body of an APP1 segment.
std::string exif(int orientation, bool big_endian = true);

// Where the body of the first such segment starts.
size_t body_of(std::string_view file, int marker);

std::string with_segment(std::string file, int marker, std::string_view body);
std::string without_segments(std::string file, int marker);

}  // namespace keel::jpeg::examples
