// The driver interface over CUDA and NVML. It uses CUDA's driver API, which has no last error for a
// harmless failure to stay in.
#include <bit>
#include <string_view>

#include "base/cuda_driver.h"
#include "base/error.h"
#include "topology/cuda_api.h"
#include "topology/driver.h"
#include "topology/nvml.h"
#include "topology/sysfs.h"
#include "topology/vendor_gpu.h"

namespace keel::topology {
namespace {

struct Cuda : cuda::Api {
  void check(cuda::Result result, std::string_view action) const {
    if (result == cuda::kSuccess) return;
    fail("could not {}: {}", action, describe_cuda_result(*this, result));
  }

  cuda::Ordinal ordinal(int device) const {
    cuda::Ordinal handle = 0;
    check(device_get(&handle, device), "find a GPU");
    return handle;
  }
};

class CudaHold {
 public:
  using Address = cuda::Address;
  using Stream = cuda::Stream;
  static constexpr cuda::Result kPeerAccessAlreadyEnabled = cuda::kPeerAccessAlreadyEnabled;
  static constexpr unsigned kNonBlockingStream = cuda::kNonBlockingStream;

  CudaHold(const Cuda& functions, int device) : api(functions), ordinal_(api.ordinal(device)) {
    api.check(api.retain_context(&context_, ordinal_),
              fmt::format("get a context on GPU {}", device));
  }
  CudaHold(const CudaHold&) = delete;
  CudaHold& operator=(const CudaHold&) = delete;
  ~CudaHold() { api.release_context(ordinal_); }

  cuda::Context peer_handle() const { return context_; }

  cuda::Result queue_copy(void* destination, const void* source, size_t bytes,
                          Stream stream) const {
    return api.copy(std::bit_cast<Address>(destination), std::bit_cast<Address>(source), bytes,
                    stream);
  }

  template <class Function, class... Arguments>
  cuda::Result call(Function function, Arguments... arguments) const {
    if (const cuda::Result pushed = api.push_context(context_)) return pushed;
    const cuda::Result result = function(arguments...);
    cuda::Context popped = nullptr;
    api.pop_context(&popped);
    return result;
  }

  // Allocates memory with a fabric handle, exports it and imports it.
  Verdict share_over_fabric() const {
    const cuda::AllocationProperties properties{.type = cuda::kPinnedAllocation,
                                                .handle_types = cuda::kFabricHandleType,
                                                .location_type = cuda::kDeviceLocation,
                                                .location = ordinal_};
    size_t bytes = 0;
    cuda::Allocation original = 0;
    cuda::Result result = call(api.granularity, &bytes, &properties, cuda::kMinimumGranularity);
    if (result == cuda::kSuccess) result = call(api.create, &original, bytes, &properties, 0U);
    if (result != cuda::kSuccess) return refusal("allocate", result);

    cuda::FabricHandle handle{};
    cuda::Allocation imported = 0;
    std::string_view step = "export";
    result = call(api.export_handle, &handle, original, cuda::kFabricHandleType, 0U);
    if (result == cuda::kSuccess) {
      step = "import";
      result = call(api.import_handle, &imported, &handle, cuda::kFabricHandleType);
    }
    if (result == cuda::kSuccess) call(api.release, imported);
    call(api.release, original);
    return result == cuda::kSuccess ? Verdict{} : refusal(step, result);
  }

  const Cuda& api;

 private:
  Verdict refusal(std::string_view step, cuda::Result result) const {
    const bool lacks_channel = result == cuda::kNotPermitted;
    return {fmt::format("CUDA could not {} memory with a fabric handle: {}{}", step,
                        describe_cuda_result(api, result),
                        lacks_channel ? ". The process needs an IMEX channel, a device in "
                                        "/dev/nvidia-caps-imex-channels"
                                      : ""),
            result == cuda::kOutOfMemory};
  }

  cuda::Ordinal ordinal_;
  cuda::Context context_ = nullptr;
};

class NvidiaDriver : public Driver {
 public:
  Topology survey() const override { return nvml::survey(); }

  Order predict_order(const std::vector<Device>& surveyed) const override {
    return predict_cuda_order(surveyed);
  }

  // Until someone has called cuInit, counting the devices fails and starts nothing.
  bool is_running() const override {
    const auto library = SharedLibrary::already_open(kCudaDriverLibrary);
    if (!library) return false;
    auto* const device_count = library->find_or<cuda::Result(int*)>("cuDeviceGetCount", nullptr);
    int count = 0;
    return device_count != nullptr && device_count(&count) == cuda::kSuccess;
  }

  Verdict claims_peer_access(int device, int peer) override {
    int can = 0;
    api_->check(api_->can_access_peer(&can, api_->ordinal(device), api_->ordinal(peer)),
                "ask about peer access");
    if (can != 0) return {};
    const auto obstacle = nvml::peer_obstacle(address_of(device), address_of(peer));
    return {fmt::format("CUDA offers no peer access: {}", obstacle.value_or("it gives no cause"))};
  }

  Verdict try_fabric(int device) override {
    switch (nvml::fabric_of(address_of(device)).state) {
      case FabricState::kAbsent:
        return {"the GPU is not on an NVLink fabric"};
      case FabricState::kNotStarted:
        return {"the GPU has not joined its fabric. Is nvidia-fabricmanager running?", true};
      case FabricState::kStarting:
        return {"the GPU is still joining its fabric", true};
      case FabricState::kFailed:
        return {"the GPU failed to join its fabric. See the log of nvidia-fabricmanager"};
      default:  // Where NVML is too old to know, the attempt alone decides.
        return CudaHold(*api_, device).share_over_fabric();
    }
  }

  std::unique_ptr<Gpu> open(int device) override {
    return std::make_unique<VendorGpu<CudaHold>>(*api_, device);
  }

 private:
  const std::string& address_of(int device) { return start().devices[device].pci_address; }

  Enumeration enumerate() override {
    using enum Enumeration::Status;
    const auto library = SharedLibrary::open(kCudaDriverLibrary);
    if (!library) return {kNotInstalled, {}, "NVIDIA's driver (libcuda.so.1) was not found"};
    const Cuda& api = api_.emplace(Cuda{{*library}});
    const cuda::Result result = api.init(0);
    if (result == cuda::kStubLibrary) {
      return {
          kNotInstalled, {}, fmt::format("{} is a stub, not a driver", library->path().c_str())};
    }
    int count = 0;
    if (result != cuda::kNoDevice) {
      api.check(result, "start CUDA");
      api.check(api.device_count(&count), "count the GPUs");
    }
    Enumeration found{kRunning, {}, count == 0 ? "CUDA sees no GPU" : ""};
    for (int device = 0; device < count; ++device) found.devices.push_back(identity_of(device));
    return found;
  }

  Device identity_of(int index) const {
    const cuda::Ordinal ordinal = api_->ordinal(index);
    std::array<char, 256> name{};
    std::array<char, 32> address{};
    cuda::Uuid uuid{};
    api_->check(api_->device_name(name.data(), name.size() - 1, ordinal), "read a GPU's name");
    api_->check(api_->device_uuid(&uuid, ordinal), "read a GPU's UUID");
    api_->device_pci_address(address.data(), address.size() - 1, ordinal);  // It may have none.

    Device device;
    device.name = name.data();
    device.is_mig = device.name.find(" MIG ") != std::string::npos;
    device.uuid = (device.is_mig ? "MIG-" : "GPU-") + nvml::uuid_text(uuid.bytes);
    device.pci_address = sysfs::normal_address(address.data());
    return device;
  }

  std::optional<Cuda> api_;
};

}  // namespace

Driver& nvidia_driver() {
  static auto* const instance = new NvidiaDriver;  // Other threads may outlive static objects.
  return *instance;
}

bool cuda_is_installed() { return SharedLibrary::open(kCudaDriverLibrary).has_value(); }

}  // namespace keel::topology
