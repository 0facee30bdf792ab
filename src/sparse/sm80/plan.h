// Which linear kernel serves a shape, and on what grid. A pure function of the shape and the
// device.
#pragma once

#include <vector>

#include "runtime/device_info.h"
#include "sparse/cuda/operands.h"
#include "sparse/sm80/arguments.h"

namespace keel::sparse::sm80 {

struct Design {
  Method method = Method::kWidened;
  Tiling tiling{};

  int shared_bytes() const { return tiling.shared_bytes(method); }
};

struct Plan {
  Design design;
  int token_tiles = 0;  // At most.
  int feature_tiles = 0;
};

// Every design that a plan for this device can have.
std::vector<Design> designs(bool accurate, const runtime::DeviceInfo& device);

// There is at least one token and one feature.
Plan plan_linear(const Shape& shape, bool accurate, const runtime::DeviceInfo& device);

}  // namespace keel::sparse::sm80
