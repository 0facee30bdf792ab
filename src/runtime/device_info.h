// What planners may know about a GPU. Plain data, so that tests can make devices up.
#pragma once

#include <optional>
#include <string>

namespace keel::runtime {

struct DeviceInfo {
  std::string name;
  int major = 0;  // Compute capability.
  int minor = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // The opt-in limit.
  int l2_bytes = 0;

  // For kernels that run on any GPU.
  std::string architecture() const { return "sm_" + std::to_string(10 * major + minor); }
};

// Queried once for each device. Throws when there is no driver or no such device.
const DeviceInfo& device_info(int device);

std::optional<std::string> why_not_hopper(const DeviceInfo& device);

}  // namespace keel::runtime
