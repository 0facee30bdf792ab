// The kernel of tile.cuh, with a GPU's float formats and its record of faults.
#pragma once

#include "device/fault.cuh"
#include "device/types.cuh"
#include "rotary/cuda/kernels/tile.cuh"

namespace keel::rotary::cuda {

using device::BFloat16;
using device::Float16;

template <class TheElement, class TheAngle, int kTheRun, bool kIsInterleaved>
struct DeviceFormat {
  using Element = TheElement;
  using Angle = TheAngle;
  static constexpr int kRun = kTheRun;
  static constexpr bool kInterleaved = kIsInterleaved;

  KEEL_DEVICE static Element round(float value) { return device::round_to<Element>(value); }
};

template <class Element, class Angle, int kRun, bool kInterleaved>
KEEL_DEVICE void rotate(const KernelArguments& arguments) {
  rotate_tile<DeviceFormat<Element, Angle, kRun, kInterleaved>>(arguments, [&](const Fault& fault) {
    device::report(arguments.faults, fault.kind, fault.value, fault.size);
  });
}

}  // namespace keel::rotary::cuda
