// A thread checks one value.
#pragma once

#include "bounds/cuda/arguments.h"
#include "device/fault.cuh"

namespace keel::bounds::cuda {

using namespace device;

KEEL_DEVICE void check_bounds(const Arguments& arguments) {
  const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= arguments.count) return;
  const i64 value = arguments.values[index];
  if (value < arguments.least || value > arguments.greatest) {
    report(arguments.faults, arguments.fault.kind, value, arguments.fault.size);
  }
}

}  // namespace keel::bounds::cuda
