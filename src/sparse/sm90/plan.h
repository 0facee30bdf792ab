// Which linear kernel serves a shape, and on what grid. A pure function of the shape and the
// device.
#pragma once

#include <span>

#include "runtime/device_info.h"
#include "sparse/cuda/operands.h"
#include "sparse/sm90/arguments.h"

namespace keel::sparse::sm90 {

struct Plan {
  Tiling tiling{};
  int token_tiles = 0;    // At most.
  int feature_tiles = 0;  // They may leave the last features to another plan.
  int grid = 0;
};

// Every tiling that a plan can have.
std::span<const Tiling> tilings();

// Whether a thread has room for a second set of sums.
bool can_be_accurate(const Tiling& tiling);

// There is at least one token and one feature.
Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::sm90
