// Which kernel serves a problem, and on what grid. Pure functions of the problem and the device.
#pragma once

#include "attention/cuda/variant.h"
#include "attention/problem.h"
#include "attention/sm90/arguments.h"
#include "runtime/device_info.h"

namespace keel::attention::sm90 {

struct Plan {
  Variant variant;
  Tiles queries{};
  Tiles keys{};
  Schedule schedule{};  // Without its counter.
  int grid = 0;

  bool needs_counter() const { return grid < schedule.slices * schedule.tiles; }
};

Tiles key_tiles_of(const Variant& variant);

// The shape has at least one batch and one head.
Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device);
Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
