// The CPU back end on each instruction set, against the filter's definition in doubles.
#include "keel/resize.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "base/calls.h"
#include "base/cpu/half.h"
#include "base/each_target.h"

namespace keel::jpeg {
namespace {

constexpr int kHeight = 11;
constexpr int kWidth = 53;

std::vector<uint8_t> noise() {
  std::mt19937 random(0);  // NOLINT(*-msc*,bugprone-random-generator-seed)
  std::vector<uint8_t> pixels(size_t{3} * kHeight * kWidth);
  std::ranges::generate(pixels, [&] { return static_cast<uint8_t>(random()); });
  return pixels;
}

TensorView image_of(std::vector<uint8_t>& pixels) {
  return contiguous_view(pixels.data(), DType::kUInt8, {3, kHeight, kWidth});
}

TensorView batch_of(void* data, DType dtype, int64_t height, int64_t width) {
  return contiguous_view(data, dtype, {1, 3, height, width});
}

double triangle(int source, int64_t sources, int target, int targets) {
  const double scale = static_cast<double>(sources) / targets;
  return std::max(0.0, 1 - std::abs(source + 0.5 - (target + 0.5) * scale) / std::max(scale, 1.0));
}

double expected(const Crop& crop, int channel, int y, int height, int x, int width) {
  const auto* pixels = static_cast<const uint8_t*>(crop.image.data);
  double sum = 0;
  double total = 0;
  for (int row = 0; row < crop.height; ++row) {
    for (int column = 0; column < crop.width; ++column) {
      const double weight = triangle(row, crop.height, y, height) *
                            triangle(column, crop.width, crop.flip ? width - 1 - x : x, width);
      sum += weight * pixels[(channel * kHeight + crop.top + row) * kWidth + crop.left + column];
      total += weight;
    }
  }
  return sum / total;
}

// `half_ulp` is that of the values just below 256.
template <class T>
void expect_right_pixels(DType dtype, double half_ulp) {
  constexpr int kRows = 4;
  std::vector<uint8_t> pixels = noise();
  for (const int sources : {1, 3, 16, 51}) {
    for (const int width : {1, 16, 21}) {
      const Crop crop{image_of(pixels), 1, 2, 10, sources, sources == 16};
      std::vector<T> batch(size_t{3} * kRows * width);
      resize({&crop, 1}, {}, batch_of(batch.data(), dtype, kRows, width), {.threads = 2});
      for (int i = 0; i < std::ssize(batch); ++i) {
        ASSERT_NEAR(static_cast<float>(batch[i]),
                    expected(crop, i / width / kRows, i / width % kRows, kRows, i % width, width),
                    half_ulp + 0x1p-12)
            << "element " << i << " of " << sources << " columns to " << width;
      }
    }
  }
}

KEEL_ON_EACH_TARGET(JpegResize);

TEST_P(JpegResize, PixelsAreTheTriangleFiltersRoundedOnce) {
  expect_right_pixels<uint8_t>(DType::kUInt8, 0.5);
  expect_right_pixels<float>(DType::kFloat32, 0x1p-17);
  expect_right_pixels<BFloat16>(DType::kBFloat16, 0.5);
  expect_right_pixels<Float16>(DType::kFloat16, 0x1p-4);
}

TEST(JpegResizeArguments, RefusalsGiveTheRequirementAndTheValue) {
  std::vector<uint8_t> pixels = noise();
  std::vector<float> values(3);
  const auto expect_refusal = [&](const Crop& crop, DType dtype, const char* message) {
    EXPECT_THAT([&] { resize({&crop, 1}, {}, batch_of(values.data(), dtype, 1, 1), {}); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
  };
  Crop crop{image_of(pixels), 0, 50, 1, 4};
  expect_refusal(crop, DType::kFloat32, "image 0 must contain its crop, got shape [3, 11, 53]");
  crop.width = 3;
  expect_refusal(crop, DType::kInt32, "batch must have dtype uint8, float32, bfloat16 or float16");
  crop.image.strides[1] = 1;
  expect_refusal(crop, DType::kFloat32, "image 0 must be contiguous");
  crop.image.sizes[0] = 1;
  expect_refusal(crop, DType::kFloat32, "image 0 must have shape [3, 11, 53], got [1, 11, 53]");
}

}  // namespace
}  // namespace keel::jpeg
