// Which devices CUDA or HIP would see, worked out from the environment without starting either.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "keel/topology.h"

namespace keel::topology {

struct Order {
  std::vector<size_t> positions;  // Among the surveyed devices, of index 0, 1 and so on.
  std::string why_unknown;        // If set, only the driver can tell, and `positions` is empty.
};

Order predict_cuda_order(const std::vector<Device>& surveyed);
Order predict_hip_order(const std::vector<Device>& surveyed);

}  // namespace keel::topology
