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
  int token_tiles = 0;
  int feature_tiles = 0;  // Each as wide as a cluster's.
  int grid = 0;
};

// Every tiling that a plan can have.
std::span<const Tiling> tilings();

// Whether a thread has room for a second set of sums.
bool can_be_accurate(const Tiling& tiling);

// Whether a tile is made of pairs of boxes, and is finished by one block.
bool can_store_by_tma(const Tiling& tiling);

// There is at least one token and one feature.
Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::sm90
