// The private operators of python/torchkeel/image that make a batch.
//
// `crops` is the address of each image's top, left, height, width and flip. `normalization` has
// three scales and then three shifts.
#include "keel/resize.h"

#include <array>
#include <bit>
#include <cstdint>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "convert.h"
#include "jpeg/resizing/random_crops.h"
#include "jpeg_arguments.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

using CropFields = std::array<int64_t, 5>;

jpeg::Normalization normalization_of(const std::vector<double>& numbers) {
  require(numbers.size() == 6, "resize: normalization needs 6 numbers, got {}", numbers.size());
  const auto at = [&](size_t index) { return static_cast<float>(numbers[index]); };
  return {{at(0), at(1), at(2)}, {at(3), at(4), at(5)}};
}

void resize(const std::vector<Tensor>& images, int64_t crops,
            const std::vector<double>& normalization, int64_t interpolation, int64_t threads,
            Tensor& batch) {
  std::vector<jpeg::Crop> converted;
  converted.reserve(images.size());
  for (const auto& [top, left, height, width, flip] :
       array_at<CropFields>(crops, std::ssize(images))) {
    converted.push_back({view(images[converted.size()]), top, left, height, width, flip != 0});
  }
  jpeg::resize(converted, normalization_of(normalization), view(batch),
               on_own_threads(CallScope(batch).context(), threads),
               static_cast<jpeg::Interpolation>(interpolation));
}

std::tuple<int64_t, MaybeTensor> decode_resized(int64_t addresses, int64_t sizes, int64_t count,
                                                int64_t mode, int64_t gpu, bool oriented,
                                                int64_t backend, int64_t max_pixels,
                                                int64_t max_scans, bool partial, int64_t crops,
                                                const std::vector<double>& normalization,
                                                int64_t interpolation, int64_t threads,
                                                Tensor& batch) {
  std::vector<jpeg::FileCrop> converted;
  converted.reserve(count);
  for (const auto& [top, left, height, width, flip] : array_at<CropFields>(crops, count)) {
    converted.push_back({{top, left, height, width}, flip != 0});
  }
  return report_of(
      jpeg::decode_resized(files_at(addresses, sizes, count), converted,
                           options_of(mode, gpu, oriented, backend, max_pixels, max_scans, partial),
                           normalization_of(normalization), view(batch),
                           on_own_threads(CallScope(batch).context(), threads),
                           static_cast<jpeg::Interpolation>(interpolation)));
}

// Each of `images` is a height, a width and a seed. Their crops go to `boxes`.
void choose_random_crops(int64_t images, int64_t count, double least_scale, double greatest_scale,
                         double least_ratio, double greatest_ratio, int64_t boxes) {
  const jpeg::resizing::CropRanges ranges{{least_scale, greatest_scale},
                                          {least_ratio, greatest_ratio}};
  auto* next = std::bit_cast<jpeg::Box*>(boxes);
  for (const auto& [height, width, seed] : array_at<std::array<int64_t, 3>>(images, count)) {
    *next++ = jpeg::resizing::random_crop(height, width, ranges, seed);
  }
}

}  // namespace

KEEL_REGISTER(as_operator<choose_random_crops>("_choose_random_crops"),
              as_operator<resize>("_resize_into"),
              as_operator<decode_resized>("_decode_resized_into"))

}  // namespace keel::torch_binding
