// Which kernel serves a problem, and on what grid. Pure functions of the problem and the device.
#pragma once

#include <optional>
#include <string>

#include "attention/cuda/variant.h"
#include "attention/problem.h"
#include "attention/sm90/arguments.h"
#include "runtime/device_info.h"
#include "runtime/launch.h"

namespace keel::attention::sm90 {

struct Plan {
  Variant variant;
  TileShape tiles;
  WorkList work;
  runtime::LaunchShape launch;
  bool needs_counter = false;  // For Schedule::claimed.
};

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);

// The shape has at least one batch and one head.
Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device);
Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::sm90
