#include "jpeg/cpu/planes.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "jpeg/cpu/split.h"
#include "jpeg/mixing.h"

namespace keel::jpeg::cpu {
namespace {

// libjpeg-turbo's vector code is fastest on aligned rows.
constexpr int kRowAlignment = 64;

std::array<uint8_t, 3> rgb_of(const uint8_t* pixel, int samples) {
  if (samples == 3) return {pixel[0], pixel[1], pixel[2]};
  return {primary_of(pixel[0], pixel[3]), primary_of(pixel[1], pixel[3]),
          primary_of(pixel[2], pixel[3])};
}

}  // namespace

PlaneWriter::PlaneWriter(const Job& job, const RowLayout& layout, uint8_t* image)
    : width_(job.window_or_all().width),
      plane_bytes_(width_ * job.window_or_all().height),
      samples_(layout.samples),
      margin_bytes_(layout.margin * layout.samples),
      channels_(job.shape.channels),
      placement_(placement_of(job.orientation, width_, job.window_or_all().height)),
      image_(image),
      row_step_(round_up(layout.pixels * layout.samples, kRowAlignment)),
      pixels_(kBandRows * row_step_),
      planes_(placement_.x_step == 1 ? 0 : width_ * kBandRows * channels_) {
  for (int row = 0; row < kBandRows; ++row) rows_[row] = &pixels_[row * row_step_];
}

void PlaneWriter::write_band(int first_row, int rows) {
  uint8_t* origin = image_ + placement_.origin + first_row * placement_.y_step;
  if (placement_.x_step == 1) {
    for (int row = 0; row < rows; ++row) {
      split_row(rows_[row], origin + row * placement_.y_step, plane_bytes_);
    }
    return;
  }
  const int64_t band_bytes = kBandRows * width_;
  for (int row = 0; row < rows; ++row) split_row(rows_[row], &planes_[row * width_], band_bytes);
  for (int channel = 0; channel < channels_; ++channel) {
    turn_band(&planes_[channel * band_bytes], rows, origin + channel * plane_bytes_);
  }
}

void PlaneWriter::split_row(const uint8_t* pixels, uint8_t* planes, int64_t plane_step) const {
  // Locals, since a store of a byte might change any member as far as the compiler knows.
  const int64_t width = width_;
  const int samples = samples_;
  pixels += margin_bytes_;
  if (samples == 1) {
    for (int channel = 0; channel < channels_; ++channel) {
      std::copy_n(pixels, width, planes + channel * plane_step);
    }
  } else if (samples == channels_) {
    split_pixels(pixels, width, samples, planes, plane_step);
  } else if (channels_ == 1) {
    for (int64_t x = 0; x < width; ++x) {
      const auto [red, green, blue] = rgb_of(pixels + x * samples, samples);
      planes[x] = luma_of(red, green, blue);
    }
  } else {
    for (int64_t x = 0; x < width; ++x) {
      const auto rgb = rgb_of(pixels + x * samples, samples);
      for (int channel = 0; channel < 3; ++channel) planes[channel * plane_step + x] = rgb[channel];
    }
  }
}

// The inner loop runs along the image's rows.
void PlaneWriter::turn_band(const uint8_t* band, int rows, uint8_t* origin) const {
  const int64_t width = width_;
  const int64_t x_step = placement_.x_step;
  const int64_t y_step = placement_.y_step;
  if (x_step == -1) {
    for (int64_t y = 0; y < rows; ++y) {
      std::reverse_copy(band + y * width, band + (y + 1) * width, origin + y * y_step + 1 - width);
    }
    return;
  }
  for (int64_t x = 0; x < width; ++x) {
    for (int64_t y = 0; y < rows; ++y) origin[x * x_step + y * y_step] = band[y * width + x];
  }
}

}  // namespace keel::jpeg::cpu
