#include "jpeg/header/examples.h"

#include <array>
#include <cstdio>  // jpeglib.h needs FILE.
#include <cstdlib>

// clang-format off
#include <jpeglib.h>
// clang-format on

namespace keel::jpeg::examples {
namespace {

using namespace std::string_literals;

constexpr size_t kMarkerAndLength = 4;

void set_colors(jpeg_compress_struct& info, Colors colors) {
  constexpr std::array kInputs{JCS_GRAYSCALE, JCS_RGB, JCS_RGB, JCS_CMYK, JCS_CMYK};
  constexpr std::array kStored{JCS_GRAYSCALE, JCS_YCbCr, JCS_RGB, JCS_CMYK, JCS_YCCK};
  constexpr std::array kComponents{1, 3, 3, 4, 4};
  const auto index = static_cast<size_t>(colors);
  info.in_color_space = kInputs[index];
  info.input_components = kComponents[index];
  jpeg_set_defaults(&info);
  jpeg_set_colorspace(&info, kStored[index]);
}

void write_rows(jpeg_compress_struct& info, const Recipe& recipe) {
  std::vector<JSAMPLE> row(size_t{info.image_width} * info.input_components);
  while (info.next_scanline < info.image_height) {
    const auto y = static_cast<int>(info.next_scanline);
    for (int i = 0; i < std::ssize(row); ++i) {
      row[i] =
          recipe.grey_level ? recipe.grey_level(i / info.input_components, y) : i * i / 16 + 9 * y;
    }
    JSAMPROW rows = row.data();
    jpeg_write_scanlines(&info, &rows, 1);
  }
}

}  // namespace

std::string encode(const Recipe& recipe) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  errors.emit_message = [](j_common_ptr, int) {};
  jpeg_create_compress(&info);
  unsigned char* data = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &data, &size);

  info.image_width = recipe.width;
  info.image_height = recipe.height;
  set_colors(info, recipe.colors);
  jpeg_set_quality(&info, recipe.quality, FALSE);
  info.restart_interval = recipe.restart_interval;
  info.optimize_coding = recipe.optimizes_tables ? TRUE : FALSE;
  std::vector<jpeg_scan_info> scans;
  if (recipe.scans == Scans::kProgressive) jpeg_simple_progression(&info);
  if (recipe.scans == Scans::kLossless) jpeg_enable_lossless(&info, 1, 0);
  if (recipe.scans == Scans::kOneForEachComponent) {
    for (int i = 0; i < info.num_components; ++i) scans.push_back({1, {i}, 0, 63, 0, 0});
    info.scan_info = scans.data();
    info.num_scans = info.num_components;
  }

  jpeg_start_compress(&info, TRUE);
  write_rows(info, recipe);
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string file(data, data + size);
  std::free(data);
  return file;
}

std::vector<std::string> assortment() {
  std::vector<std::string> files{
      encode({.restart_interval = 1}),
      encode({.quality = 2}),
      encode({.scans = Scans::kOneForEachComponent, .restart_interval = 2}),
      without_segments(encode(), 0xC4),
      without_segments(encode(), 0xE0),
      with_segment(encode(), 0xE1, exif(6)),
      with_segment(encode({.colors = Colors::kCmyk}), 0xE1, exif(3, false)),
  };
  for (const Colors colors :
       {Colors::kGray, Colors::kYCbCr, Colors::kRgb, Colors::kCmyk, Colors::kYcck}) {
    for (const Scans scans :
         {Scans::kOne, Scans::kOneForEachComponent, Scans::kProgressive, Scans::kLossless}) {
      files.push_back(encode({colors, scans, /*width=*/9, /*height=*/10, 0, 75, true}));
    }
  }
  return files;
}

std::string segment(int marker, std::string_view body) {
  const size_t length = body.size() + 2;
  const std::string head{'\xFF', static_cast<char>(marker), static_cast<char>(length >> 8),
                         static_cast<char>(length)};
  return head + std::string(body);
}

std::string exif(int orientation, bool big_endian) {
  const char value = static_cast<char>(orientation);
  if (big_endian)
    return "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s + value + "\0\0"s;
  return "Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"s + value + "\0\0\0"s;
}

size_t body_of(std::string_view file, int marker) {
  const size_t found = file.find(std::string{'\xFF', static_cast<char>(marker)});
  return found == std::string::npos ? found : found + kMarkerAndLength;
}

std::string with_segment(std::string file, int marker, std::string_view body) {
  return file.insert(2, segment(marker, body));
}

std::string without_segments(std::string file, int marker) {
  for (size_t body = body_of(file, marker); body != std::string::npos;
       body = body_of(file, marker)) {
    const File bytes = bytes_of(file);
    file.erase(body - kMarkerAndLength, 2 + (bytes[body - 2] << 8 | bytes[body - 1]));
  }
  return file;
}

}  // namespace keel::jpeg::examples
