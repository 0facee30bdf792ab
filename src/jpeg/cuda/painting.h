// How the kernels get from a file's components to its image.
#pragma once

#include <algorithm>

#include "jpeg/cuda/arguments.h"
#include "jpeg/decoder.h"
#include "jpeg/geometry.h"

namespace keel::jpeg::cuda {

// libjpeg-turbo filters only where it doubles, and doubles only rows of more than two samples.
inline Upsampling upsampling_of(const Header& header, const Component& component) {
  const Size finest = finest_sampling(header);
  const int horizontal = finest.width / component.horizontal;
  const int vertical = finest.height / component.vertical;
  const bool smooth =
      vertical <= 2 &&
      (horizontal == 1 || (horizontal == 2 && samples_of(header, component).width > 2));
  return {horizontal, vertical, smooth};
}

inline Conversion conversion_of(const Job& job) {
  const ColorSpace space = job.header.color_space;
  const bool is_luma = space == ColorSpace::kYCbCr && job.shape.channels == 1;
  return {.components = is_luma ? 1 : static_cast<int>(job.header.components.size()),
          .channels = job.shape.channels,
          .has_chroma = !is_luma && (space == ColorSpace::kYCbCr || space == ColorSpace::kYcck)};
}

// The painter's runs start at multiples of their length, and it stores whole ones fastest.
inline Box in_whole_runs(const Header& header, const Box& window) {
  const int64_t left = window.left / kRunPixels * kRunPixels;
  const int64_t right = round_up(window.left + window.width, kRunPixels);
  return {window.top, left, window.height, std::min<int64_t>(right, header.width) - left};
}

// The blocks of a component that the job's window is made of. The filter reaches one sample out.
inline Box blocks_under_window(const Job& job, const Component& component) {
  const Upsampling upsampling = upsampling_of(job.header, component);
  const auto blocks_along = [&](int64_t first_pixel, int64_t pixels, int factor, int64_t samples) {
    const int reach = upsampling.smooth && factor == 2 ? 1 : 0;
    const int64_t first = std::max<int64_t>(first_pixel / factor - reach, 0) / 8;
    const int64_t last = std::min((first_pixel + pixels - 1) / factor + reach, samples - 1) / 8;
    return std::pair(first, last + 1 - first);
  };
  const Box window = job.window_or_all();
  const Size samples = samples_of(job.header, component);
  const auto [top, rows] =
      blocks_along(window.top, window.height, upsampling.vertical, samples.height);
  const auto [left, columns] =
      blocks_along(window.left, window.width, upsampling.horizontal, samples.width);
  return {top, left, rows, columns};
}

}  // namespace keel::jpeg::cuda
