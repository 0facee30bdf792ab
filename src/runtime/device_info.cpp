#include "runtime/device_info.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/memo.h"
#include "runtime/driver.h"
#include "runtime/green_context.h"
#include "runtime/per_device.h"

namespace keel::runtime {
namespace {

struct Generation {
  std::string_view backend;
  int level;
  int shared_kibibytes;
};

// Ada runs the sm80 back end too, with FP8 and in the least shared memory of any card.
constexpr std::array kGenerations{Generation{"sm80", 80, 163}, Generation{"sm89", 89, 99},
                                  Generation{"sm90", 90, 227}};

DeviceInfo query(CUdevice device) {
  const auto attribute = [device](CUdevice_attribute which) {
    int value = 0;
    check(driver().device_attribute(&value, which, device), "read a GPU's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), name.size() - 1, device), "read a GPU's name");
  return {
      .name = name.data(),
      .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      .minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
  };
}

}  // namespace

DeviceInfo restricted_to(std::string_view backend, DeviceInfo device) {
  if (backend.empty() || backend == "auto") return device;
  const auto* const wanted = std::ranges::find(kGenerations, backend, &Generation::backend);
  require(wanted != kGenerations.end(),
          "TORCHKEEL_BACKEND must be auto, sm80, sm89 or sm90, got '{}'", backend);
  // Hopper's own instructions are missing from later cards too.
  require(wanted->level == 90 ? device.is_hopper() : device.level() >= wanted->level,
          "TORCHKEEL_BACKEND={} cannot run on the {}, of compute capability {}.{}", backend,
          device.name, device.major, device.minor);
  device.forced_level = wanted->level;
  device.shared_bytes_per_block =
      std::min(device.shared_bytes_per_block, wanted->shared_kibibytes * 1024);
  return device;
}

const DeviceInfo& device_info(int device) {
  static PerDevice<DeviceInfo> devices([](CUdevice handle) {
    return restricted_to(from_environment("TORCHKEEL_BACKEND"), query(handle));
  });
  return devices[device];
}

const DeviceInfo& device_info(const Stream& stream) {
  const DeviceInfo& whole = device_info(stream.device);
  const std::optional<int> multiprocessors = green_multiprocessors(stream);
  if (!multiprocessors) return whole;
  static Memo<std::pair<int, int>, std::shared_ptr<const DeviceInfo>> shares;
  return *shares.get({stream.device, *multiprocessors}, [&] {
    auto share = std::make_shared<DeviceInfo>(whole);
    share->multiprocessors = *multiprocessors;
    return share;
  });
}

std::optional<std::string> why_no_tensor_cores(const DeviceInfo& device) {
  if (device.level() >= 80) return std::nullopt;
  return fmt::format("it needs compute capability 8.0 or later, and the {} has {}.{}", device.name,
                     device.major, device.minor);
}

}  // namespace keel::runtime
