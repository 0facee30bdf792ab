// From libjpeg-turbo's rows of whole pixels to the planes of an image, turned as EXIF says.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/cpu/buffer.h"
#include "jpeg/cpu/reader.h"
#include "jpeg/decoder.h"
#include "jpeg/orientation.h"

namespace keel::jpeg::cpu {

class PlaneWriter {
 public:
  // Few enough to stay in cache, and enough for long runs of bytes in a transposed image.
  static constexpr int kBandRows = 32;

  // The image is made of the job's window, and its rows are counted from there.
  PlaneWriter(const Job& job, const RowLayout& layout, uint8_t* image);

  // The rows to fill before each `write_band`.
  std::span<uint8_t*> band() { return rows_; }

  void write_band(int first_row, int rows);

 private:
  void split_row(const uint8_t* pixels, uint8_t* planes, int64_t plane_step) const;
  void turn_band(const uint8_t* band, int rows, uint8_t* origin) const;

  int64_t width_;
  int64_t plane_bytes_;
  int samples_;
  int64_t margin_bytes_;
  int channels_;
  Placement placement_;
  uint8_t* image_;
  int64_t row_step_;
  Buffer<uint8_t> pixels_;
  Buffer<uint8_t> planes_;  // A band's, for an image whose rows do not run as the file's do.
  std::array<uint8_t*, kBandRows> rows_{};
};

}  // namespace keel::jpeg::cpu
