#include "jpeg/resizing/random_crops.h"

#include <algorithm>
#include <cmath>

namespace keel::jpeg::resizing {
namespace {

// Steele, Lea and Flood's SplitMix64, which costs nothing to seed. From 0 up to 1.
double next_uniform(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

}  // namespace

Box random_crop(int64_t height, int64_t width, const CropRanges& ranges, uint64_t seed) {
  constexpr int kAttempts = 10;  // torchvision's.
  const auto between = [&](double least, double greatest) {
    return std::lerp(least, greatest, next_uniform(seed));
  };
  const auto whole = [](double number) { return static_cast<int64_t>(number); };
  const auto all_rows = static_cast<double>(height);
  const auto all_columns = static_cast<double>(width);
  const auto [narrowest, widest] = ranges.ratio;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = all_rows * all_columns * between(ranges.scale[0], ranges.scale[1]);
    const double ratio = std::exp(between(std::log(narrowest), std::log(widest)));
    const double rows = std::rint(std::sqrt(area / ratio));
    const double columns = std::rint(std::sqrt(area * ratio));
    if (rows >= 1 && rows <= all_rows && columns >= 1 && columns <= all_columns) {
      const int64_t top = std::min(whole(between(0, all_rows - rows + 1)), height - whole(rows));
      const int64_t left =
          std::min(whole(between(0, all_columns - columns + 1)), width - whole(columns));
      return {top, left, whole(rows), whole(columns)};
    }
  }
  // The largest central box whose proportions are allowed.
  const int64_t rows = whole(std::clamp(std::rint(all_columns / narrowest), 1.0, all_rows));
  const int64_t columns = whole(std::clamp(std::rint(all_rows * widest), 1.0, all_columns));
  return {(height - rows) / 2, (width - columns) / 2, rows, columns};
}

}  // namespace keel::jpeg::resizing
