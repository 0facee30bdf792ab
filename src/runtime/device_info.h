// What planners may know about a GPU. Plain data, so that tests can make devices up.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/launch.h"

namespace keel::runtime {

inline constexpr int kReservedSharedBytes = 1024;  // By the driver, for each block.

struct DeviceInfo {
  std::string name;
  int major = 0;  // Compute capability.
  int minor = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // The opt-in limit.
  int l2_bytes = 0;
  int forced_level = 0;

  // The compute capability whose instructions kernels may use, as in 89.
  int level() const { return forced_level != 0 ? forced_level : 10 * major + minor; }
  bool is_hopper() const { return level() == 90; }
  bool overlaps_kernels() const { return level() >= 90; }  // See LaunchShape::starts_early.

  // The shared memory that each of so many blocks may have on one multiprocessor, and the inverse.
  int shared_bytes_for_each(int blocks) const {
    return (shared_bytes_per_block + kReservedSharedBytes) / blocks - kReservedSharedBytes;
  }
  int blocks_with(int shared_bytes) const {
    return (shared_bytes_per_block + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
  }

  // What kernels are compiled for.
  std::string architecture() const {
    return "sm_" + std::to_string(10 * major + minor) + (is_hopper() ? "a" : "");
  }
};

// `device` with only the instructions and the shared memory that a value of TORCHKEEL_BACKEND
// allows. Throws for an unknown value, and for one that the device cannot run.
DeviceInfo restricted_to(std::string_view backend, DeviceInfo device);

// Queried once for each device, and restricted by TORCHKEEL_BACKEND. Throws when there is no driver
// or no such device.
const DeviceInfo& device_info(int device);

// The same with the multiprocessors that the stream's work may use. Plans take this one.
const DeviceInfo& device_info(const Stream& stream);

std::optional<std::string> why_no_tensor_cores(const DeviceInfo& device);

}  // namespace keel::runtime
