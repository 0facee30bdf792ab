// The driver interface over HIP. Any call of HIP starts it, so the survey reads the kernel's
// tables.
#include <atomic>
#include <exception>
#include <mutex>
#include <string_view>

#include "base/error.h"
#include "topology/driver.h"
#include "topology/hip_api.h"
#include "topology/sysfs.h"

namespace keel::topology {
namespace {

constexpr std::array kHipLibraries{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                   "libamdhip64.so"};

// A second copy of HIP would not share the first one's devices, so that of the process comes first.
std::optional<SharedLibrary> loaded_hip() {
  for (const char* name : kHipLibraries) {
    if (const auto library = SharedLibrary::already_open(name)) return library;
  }
  return std::nullopt;
}

std::optional<SharedLibrary> open_hip() {
  if (const auto library = loaded_hip()) return library;
  std::string errors;
  for (const char* name : kHipLibraries) {
    if (const auto library = SharedLibrary::open(name, errors)) return library;
  }
  return std::nullopt;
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

class HipGpu : public Gpu {
 public:
  HipGpu(const Hip& api, int device) : api_(api), device_(device) {}

  ~HipGpu() override {
    if (stream_ != nullptr) on_device(api_.destroy_stream, stream_);
  }

  bool enable_peer_access(Gpu& peer) override {
    const hip::Result result = on_device(api_.enable_peer_access, index_of(peer), 0U);
    if (result == hip::kPeerAccessAlreadyEnabled) return false;
    api_.check(result, "enable peer access");
    return true;
  }

  void disable_peer_access(Gpu& peer) noexcept override {
    on_device(api_.disable_peer_access, index_of(peer));
  }

  Memory allocate(size_t bytes) override {
    void* data = nullptr;
    api_.check(on_device(api_.allocate, &data, bytes), "allocate GPU memory");
    return {data, [this](void* memory) { on_device(api_.free, memory); }};
  }

  Memory allocate_pinned(size_t bytes) override {
    void* data = nullptr;
    api_.check(on_device(api_.allocate_pinned, &data, bytes, 0U), "allocate pinned memory");
    return {data, [this](void* pinned) { on_device(api_.free_pinned, pinned); }};
  }

  void copy(void* destination, const void* source, size_t bytes, int repeats) override {
    const auto queue_and_wait = [&] {
      hip::Result result = hip::kSuccess;
      if (stream_ == nullptr) result = api_.create_stream(&stream_, hip::kNonBlockingStream);
      for (int i = 0; i < repeats && result == hip::kSuccess; ++i) {
        result = api_.copy(destination, source, bytes, hip::kInferDirection, stream_);
      }
      return result == hip::kSuccess ? api_.await_stream(stream_) : result;
    };
    api_.check(on_device(queue_and_wait), "copy memory");
  }

 private:
  static int index_of(Gpu& gpu) { return static_cast<HipGpu&>(gpu).device_; }

  template <class Function, class... Arguments>
  hip::Result on_device(Function function, Arguments... arguments) const {
    int previous = 0;
    hip::Result result = api_.current_device(&previous);
    if (result == hip::kSuccess) result = api_.set_device(device_);
    if (result == hip::kSuccess) {
      result = function(arguments...);
      api_.set_device(previous);
    }
    return api_.settle(result);
  }

  const Hip& api_;
  int device_;
  hip::Stream stream_ = nullptr;
};

class AmdDriver : public Driver {
 public:
  Topology survey() const override { return sysfs::survey_kfd(); }

  Order predict_order(const std::vector<Device>& surveyed) const override {
    return predict_hip_order(surveyed);
  }

  bool is_running() const override { return is_running_; }

  const Enumeration& start() override {
    std::call_once(started_, [this] {
      try {
        enumeration_ = enumerate();
      } catch (const std::exception& error) {
        enumeration_ = {Enumeration::Status::kBroken, {}, error.what()};
      }
      is_running_ = enumeration_.status == Enumeration::Status::kRunning;
    });
    return enumeration_;
  }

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

  std::unique_ptr<Gpu> open(int device) override { return std::make_unique<HipGpu>(*api_, device); }

 private:
  Enumeration enumerate() {
    using enum Enumeration::Status;
    const auto library = open_hip();
    if (!library) return {kNotInstalled, {}, "HIP (libamdhip64.so), part of ROCm, was not found"};
    const Hip& api = api_.emplace(Hip{{*library}});
    int count = 0;
    const hip::Result result = api.settle(api.device_count(&count));
    if (result != hip::kNoDevice) api.check(result, "start HIP");
    Enumeration found{kRunning, {}, count == 0 ? "HIP sees no GPU" : ""};
    for (int device = 0; device < count; ++device) found.devices.push_back(identity_of(device));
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

  std::once_flag started_;
  std::atomic<bool> is_running_ = false;
  std::optional<Hip> api_;
  Enumeration enumeration_;
};

}  // namespace

Driver& amd_driver() {
  static auto* const instance = new AmdDriver;  // Other threads may outlive static objects.
  return *instance;
}

bool hip_is_loaded() { return loaded_hip().has_value(); }

}  // namespace keel::topology
