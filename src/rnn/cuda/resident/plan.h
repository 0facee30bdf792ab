// How the resident loop shares a pass among thread blocks.
#pragma once

#include <optional>

#include "rnn/cuda/cost.h"
#include "rnn/cuda/resident/arguments.h"

namespace keel::rnn::cuda::resident {

struct Plan {
  Tiling tiling;
  int groups;
  double microseconds;
};

// None for exact products, for a projection, for no steps, and where the device's registers cannot
// hold the weights.
std::optional<Plan> plan_loop(const Problem& problem, Pass pass, const runtime::DeviceInfo& device);

}  // namespace keel::rnn::cuda::resident
