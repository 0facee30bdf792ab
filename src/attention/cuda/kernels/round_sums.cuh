// The last step of a captured tensor's deterministic gradient.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/warp.cuh"

namespace keel::attention::cuda {

using namespace device;

KEEL_DEVICE void round_sums(const RoundArguments& arguments) {
  for (i64 i = blockIdx.x * kSupportThreads + threadIdx.x; i < arguments.count;
       i += gridDim.x * kSupportThreads) {
    arguments.gradient[i] += static_cast<float>(arguments.sums[i]);
  }
}

}  // namespace keel::attention::cuda
