// From planes to the image: upsampling, colour conversion and orientation, a run of pixels at a
// time. The arithmetic is libjpeg-turbo's, in 16-bit fixed point.
#pragma once

#include "device/arithmetic.cuh"
#include "jpeg/cuda/kernels/upsample.cuh"
#include "jpeg/mixing.h"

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
      return Upsampler(arguments, work.planes[index], work.upsampling[index])
          .run_at(work.left + x, work.top + y);
    };
    const auto put = [&](int channel, const Run& run) {
      u8* pixels = work.origin + x * work.x_step + y * work.y_step;
      store(work, pixels + channel * (i64{work.width} * work.height), work.width - x, run);
    };
    const Conversion& conversion = work.conversion;
    uint2 black{};  // Packed, to spare registers.
    if (conversion.components == 4) {
      const Run run = component(3);
      if (conversion.channels == 4) put(3, run);
      black = pack_bytes(run.values);
    }
    Run first = component(0);
    Run second = first;
    Run third = first;
    if (conversion.components > 1) {
      second = component(1);
      third = component(2);
      if (conversion.has_chroma) ycbcr_to_rgb(first, second, third);
      if (conversion.components == 4) {
        first = from_ink(first, black, conversion);
        second = from_ink(second, black, conversion);
        third = from_ink(third, black, conversion);
      }
      if (conversion.channels == 1) first = gray_of(first, second, third);
    }
    put(0, first);
    if (conversion.channels == 1) return;
    put(1, second);
    put(2, third);
  }

  // YCCK holds the three inks inverted. Black is mixed in unless it has a channel.
  KEEL_DEVICE static Run from_ink(Run run, uint2 black, const Conversion& conversion) {
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) {
      int& value = run.values[i];
      if (conversion.has_chroma) value = 255 - value;
      if (conversion.channels < 4) value = primary_of(value, byte_of(black, i));
    }
    return run;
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
      gray.values[i] = luma_of(red.values[i], green.values[i], blue.values[i]);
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
