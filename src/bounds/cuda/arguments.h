// What the host and the kernel agree on. NVRTC compiles this too, so it uses no standard header.
#pragma once

#include "device/fault.h"

namespace keel::bounds::cuda {

inline constexpr int kThreads = 256;

struct Arguments {
  const long long* values;
  long long count;
  long long least;
  long long greatest;
  device::Fault fault;
  device::FaultLog faults{};
};

}  // namespace keel::bounds::cuda
