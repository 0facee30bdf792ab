// Turns or mirrors an image. A thread takes one pixel of the source, in every channel.
#pragma once

#include "device/types.cuh"
#include "jpeg/nvjpeg/arguments.h"

namespace keel::jpeg::nvjpeg {

using namespace device;

KEEL_DEVICE void orient(const OrientArguments& arguments) {
  const i64 plane = i64{arguments.height} * arguments.width;
  const u32 pixel = blockIdx.x * kOrientThreads + threadIdx.x;  // A side is at most 65,535.
  if (pixel >= plane) return;
  const i64 place = arguments.origin + pixel % arguments.width * arguments.x_step +
                    pixel / arguments.width * arguments.y_step;
  for (int channel = 0; channel < arguments.channels; ++channel) {
    arguments.target[channel * plane + place] = arguments.source[channel * plane + pixel];
  }
}

}  // namespace keel::jpeg::nvjpeg
