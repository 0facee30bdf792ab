// Which kernels serve a problem, and on what grids. Pure functions of the problem and the device.
#pragma once

#include "attention/cuda/variant.h"
#include "attention/sm80/arguments.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::attention::sm80 {

Variant plan_variant(const Problem& problem, Pass pass);

// Whether the backward pass adds up dQ atomically. If not, dQ has a kernel of its own.
bool sums_atomically(const Variant& variant);

// The fastest that fits the device's shared memory.
Tiling tiling_of(Job job, const Variant& variant, const runtime::DeviceInfo& device);

struct Plan {
  Tiling tiling;
  WorkList work;
  runtime::LaunchShape launch;
};

// The shape has at least one batch and one head.
Plan plan_job(Job job, const Variant& variant, const Problem& problem,
              const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm80
