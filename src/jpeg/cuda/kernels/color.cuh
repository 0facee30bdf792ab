// From planes to the image: upsampling, colour conversion and orientation, a run of pixels at a
// time. The arithmetic is libjpeg-turbo's, in 16-bit fixed point.
#pragma once

#include "device/arithmetic.cuh"
#include "jpeg/cuda/kernels/upsample.cuh"

namespace keel::jpeg::cuda {

class Painter {
 public:
  KEEL_DEVICE static void run(const Arguments& arguments) {
    const u32 image = owner_of(blockIdx.x, arguments, arguments.images);
    if (at(arguments, arguments.damaged)[image] != 0) return;
    __shared__ ImageWork work;  // Too large for registers.
    copy_to_shared<kColorThreads>(work, at(arguments, arguments.images.items)[image]);
    __syncthreads();

    const u32 height = work.height;
    const u32 runs_per_row = ceil_div(work.width, kRunPixels);
    const u32 first = (blockIdx.x - work.first_task) * kRunsPerTask;
    const u32 end = min(first + kRunsPerTask, runs_per_row * height);
    // Neighbouring threads write neighbouring bytes, also where the image is turned on its side.
    const bool goes_down = work.x_step != 1 && work.x_step != -1;
    const u32 line = goes_down ? height : runs_per_row;
#pragma unroll 1
    for (u32 run = first + threadIdx.x; run < end; run += kColorThreads) {
      const auto along = static_cast<int>(run % line);
      const auto across = static_cast<int>(run / line);
      paint(arguments, work, (goes_down ? across : along) * kRunPixels, goes_down ? along : across);
    }
  }

 private:
  static constexpr int kHalf = 1 << 15;

  KEEL_DEVICE static constexpr int weight(double value) {
    return static_cast<int>(value * 65536 + 0.5);  // NOLINT(*-incorrect-roundings): not negative.
  }

  KEEL_DEVICE static void paint(const Arguments& arguments, const ImageWork& work, int x, int y) {
    const auto component = [&](int index) {
      return Upsampler(arguments, work.planes[index], work.upsampling[index]).run_at(x, y);
    };
    Run first = component(0);
    Run second = first;
    Run third = first;
    const Conversion conversion = work.conversion;
    if (conversion != Conversion::kGray && conversion != Conversion::kGrayToRgb) {
      second = component(1);
      third = component(2);
    }
    if (conversion == Conversion::kYCbCrToRgb) ycbcr_to_rgb(first, second, third);
    if (conversion == Conversion::kRgbToGray) first = gray_of(first, second, third);

    u8* pixels = work.origin + x * work.x_step + y * work.y_step;
    store(work, pixels, work.width - x, first);
    if (conversion == Conversion::kGray || conversion == Conversion::kRgbToGray) return;
    const i64 channel = i64{work.width} * work.height;
    store(work, pixels + channel, work.width - x, second);
    store(work, pixels + 2 * channel, work.width - x, third);
  }

  KEEL_DEVICE static void ycbcr_to_rgb(Run& first, Run& second, Run& third) {
    const auto rounded = [](int sum) { return clamp(sum >> 16, 0, 255); };
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) {
      const int luma = (first.values[i] << 16) + kHalf;
      const int blue = second.values[i] - 128;
      const int red = third.values[i] - 128;
      first.values[i] = rounded(luma + weight(1.402) * red);
      second.values[i] = rounded(luma - weight(0.34414) * blue - weight(0.71414) * red);
      third.values[i] = rounded(luma + weight(1.772) * blue);
    }
  }

  KEEL_DEVICE static Run gray_of(const Run& red, const Run& green, const Run& blue) {
    Run gray;
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) {
      const int sum = weight(0.299) * red.values[i] + weight(0.587) * green.values[i] +
                      weight(0.114) * blue.values[i];
      gray.values[i] = (sum + kHalf) >> 16;
    }
    return gray;
  }

  KEEL_DEVICE static void store(const ImageWork& work, u8* pixels, int room, const Run& run) {
    if (work.x_step == 1 && room >= kRunPixels && reinterpret_cast<u64>(pixels) % 8 == 0) {
      *reinterpret_cast<uint2*>(pixels) = pack_bytes(run.values);
      return;
    }
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) {
      if (i < room) pixels[i * work.x_step] = static_cast<u8>(run.values[i]);
    }
  }
};

}  // namespace keel::jpeg::cuda
