// The CPU back end on each instruction set, against the filter's definition in doubles.
#include "keel/resize.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/each_target.h"
#include "base/host_tensor.h"

namespace keel::jpeg {
namespace {

constexpr int kHeight = 11;
constexpr int kWidth = 53;

HostTensor noise() {
  std::mt19937 random(0);
  HostTensor image(DType::kUInt8, {3, kHeight, kWidth});
  std::generate_n(&image.element<uint8_t>(0), image.view().numel(),
                  [&] { return static_cast<uint8_t>(random()); });
  return image;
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
void expect_right_pixels(DType dtype, double half_ulp) {
  constexpr int kRows = 4;
  const HostTensor image = noise();
  Context context;
  context.threads = 2;
  for (const int sources : {1, 3, 16, 51}) {
    for (const int width : {1, 16, 21}) {
      const Crop crop{image.view(), 1, 2, 10, sources, sources == 16};
      const HostTensor batch(dtype, {1, 3, kRows, width});
      resize({&crop, 1}, {}, batch.view(), context);
      for (int i = 0; i < batch.view().numel(); ++i) {
        ASSERT_NEAR(batch.get(i),
                    expected(crop, i / width / kRows, i / width % kRows, kRows, i % width, width),
                    half_ulp + 0x1p-12)
            << "element " << i << " of " << sources << " columns to " << width;
      }
    }
  }
}

KEEL_ON_EACH_TARGET(JpegResize);

TEST_P(JpegResize, PixelsAreTheTriangleFiltersRoundedOnce) {
  expect_right_pixels(DType::kUInt8, 0.5);
  expect_right_pixels(DType::kFloat32, 0x1p-17);
  expect_right_pixels(DType::kBFloat16, 0.5);
  expect_right_pixels(DType::kFloat16, 0x1p-4);
}

TEST_P(JpegResize, ChannelsLastAndBicubicKeepAFlatImageFlat) {
  HostTensor image(DType::kUInt8, {3, kHeight, kWidth});
  for (int i = 0; i < image.view().numel(); ++i) {
    image.element<uint8_t>(i) = 50 * (1 + i / (kHeight * kWidth));
  }
  const HostTensor batch(DType::kUInt8, {1, 5, 21, 3});
  TensorView channels_last = batch.view();
  channels_last.sizes = {1, 3, 5, 21};
  channels_last.strides = {315, 1, 63, 3};
  const Crop crop{image.view(), 0, 0, kHeight, kWidth};
  resize({&crop, 1}, {}, channels_last, {}, Interpolation::kBicubic);
  for (int i = 0; i < channels_last.numel(); ++i) ASSERT_EQ(batch.get(i), 50 * (1 + i % 3)) << i;
}

TEST(JpegResizeArguments, RefusalsGiveTheRequirementAndTheValue) {
  const HostTensor image = noise();
  const auto expect_refusal = [&](const Crop& crop, DType dtype, const char* message) {
    const HostTensor batch(dtype, {1, 3, 1, 1});
    EXPECT_THAT([&] { resize({&crop, 1}, {}, batch.view(), {}); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
  };
  Crop crop{image.view(), 0, 50, 1, 4};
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
