// The driver interface over HIP. Any call of HIP starts it, so the survey reads the kernel's
// tables.
#include <atomic>
#include <string_view>

#include "base/error.h"
#include "topology/driver.h"
#include "topology/hip_api.h"
#include "topology/sysfs.h"
#include "topology/vendor_gpu.h"

namespace keel::topology {
namespace {

SharedLibrary::Names hip_libraries() {
  return {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"};
}

// A second copy of HIP would not share the first one's devices, so that of the process comes first.
std::optional<SharedLibrary> open_hip() {
  if (const auto library = SharedLibrary::any_already_open(hip_libraries())) return library;
  return SharedLibrary::open_any(hip_libraries());
}

struct Hip : hip::Api {
  // HIP keeps a failure as the thread's last error, where the next kernel launch would find it.
  hip::Result settle(hip::Result result) const {
    if (result != hip::kSuccess) take_last_error();
    return result;
  }

  void check(hip::Result result, std::string_view action) const {
    if (settle(result) != hip::kSuccess) fail("could not {}: {}", action, error_name(result));
  }
};

struct HipHold {
  using Address = void*;
  using Stream = hip::Stream;
  static constexpr hip::Result kPeerAccessAlreadyEnabled = hip::kPeerAccessAlreadyEnabled;
  static constexpr unsigned kNonBlockingStream = hip::kNonBlockingStream;

  HipHold(const Hip& functions, int index) : api(functions), device(index) {}

  int peer_handle() const { return device; }

  hip::Result queue_copy(void* destination, const void* source, size_t bytes, Stream stream) const {
    return api.copy(destination, source, bytes, hip::kInferDirection, stream);
  }

  template <class Function, class... Arguments>
  hip::Result call(Function function, Arguments... arguments) const {
    int previous = 0;
    hip::Result result = api.current_device(&previous);
    if (result == hip::kSuccess) result = api.set_device(device);
    if (result == hip::kSuccess) {
      result = function(arguments...);
      api.set_device(previous);
    }
    return api.settle(result);
  }

  const Hip& api;
  int device;
};

class AmdDriver : public Driver {
 public:
  Topology survey() const override { return sysfs::survey_kfd(); }

  Order predict_order(const std::vector<Device>& surveyed) const override {
    return predict_hip_order(surveyed);
  }

  bool is_running() const override { return is_running_; }

  Verdict claims_peer_access(int device, int peer) override {
    int can = 0;
    api_->check(api_->can_access_peer(&can, device, peer), "ask about peer access");
    if (can != 0) return {};
    return {
        "HIP offers no peer access: without XGMI it needs large BARs and a chipset that carries "
        "peer traffic"};
  }

  Verdict try_fabric(int /*device*/) override {
    return {"fabric handles are NVIDIA's, and this is an AMD GPU"};
  }

  std::unique_ptr<Gpu> open(int device) override {
    return std::make_unique<VendorGpu<HipHold>>(*api_, device);
  }

 private:
  Enumeration enumerate() override {
    using enum Enumeration::Status;
    const auto library = open_hip();
    if (!library) return {kNotInstalled, {}, "HIP (libamdhip64.so), part of ROCm, was not found"};
    const Hip& api = api_.emplace(Hip{{*library}});
    int count = 0;
    const hip::Result result = api.settle(api.device_count(&count));
    if (result != hip::kNoDevice) api.check(result, "start HIP");
    Enumeration found{kRunning, {}, count == 0 ? "HIP sees no GPU" : ""};
    for (int device = 0; device < count; ++device) found.devices.push_back(identity_of(device));
    is_running_ = true;
    return found;
  }

  Device identity_of(int index) const {
    std::array<char, 256> name{};
    std::array<char, 32> address{};
    api_->check(api_->device_name(name.data(), name.size() - 1, index), "read a GPU's name");
    api_->check(api_->device_pci_address(address.data(), address.size() - 1, index),
                "read a GPU's PCI address");
    Device device;
    device.name = name.data();
    device.pci_address = sysfs::normal_address(address.data());
    // It is the kernel's unique_id in hexadecimal. Most desktop GPUs have none.
    if (hip::Uuid uuid{}; api_->settle(api_->device_uuid(&uuid, index)) == hip::kSuccess) {
      const std::string digits(uuid.digits.begin(), uuid.digits.end());
      if (digits.find_first_not_of("0123456789abcdef") == std::string::npos) {
        device.uuid = "GPU-" + digits;
      }
    }
    return device;
  }

  std::atomic<bool> is_running_ = false;
  std::optional<Hip> api_;
};

}  // namespace

Driver& amd_driver() {
  static auto* const instance = new AmdDriver;  // Other threads may outlive static objects.
  return *instance;
}

bool hip_is_loaded() { return SharedLibrary::any_already_open(hip_libraries()).has_value(); }

}  // namespace keel::topology
