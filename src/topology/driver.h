// All that the queries ask of a vendor: CUDA with NVML, or HIP with the kernel's KFD tables.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "keel/topology.h"
#include "topology/visibility.h"

namespace keel::topology {

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

// A hold on one device's primary context, with a stream of its own. No call changes the thread's
// current device. A call that fails throws.
class Gpu {
 public:
  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  // False if it was enabled already.
  virtual bool enable_peer_access(Gpu& peer) = 0;
  virtual void disable_peer_access(Gpu& peer) noexcept = 0;

  // The memory must not outlive this object.
  virtual Memory allocate(size_t bytes) = 0;
  virtual Memory allocate_pinned(size_t bytes) = 0;

  // Queues `repeats` copies, between any two kinds of memory, and waits for them.
  virtual void copy(void* destination, const void* source, size_t bytes, int repeats) = 0;
};

struct Verdict {
  std::string why_not;  // Empty for yes.
  bool may_change = false;
};

// The devices as CUDA or HIP counts them. Each has only a name, a UUID and a PCI address.
struct Enumeration {
  enum class Status : uint8_t { kRunning, kNotInstalled, kBroken };

  Status status = Status::kRunning;
  std::vector<Device> devices;
  std::string why_empty;
};

class Driver {
 public:
  virtual ~Driver() = default;

  // These three do not start CUDA or HIP. The survey lists every GPU, hidden or not.
  virtual Topology survey() const = 0;
  virtual Order predict_order(const std::vector<Device>& surveyed) const = 0;
  virtual bool is_running() const = 0;

  // Does its work once, and creates no context.
  const Enumeration& start() {
    std::call_once(started_, [this] {
      try {
        enumeration_ = enumerate();
      } catch (const std::exception& error) {
        enumeration_ = {Enumeration::Status::kBroken, {}, error.what()};
      }
    });
    return enumeration_;
  }

  // These take indices into its devices.
  virtual Verdict claims_peer_access(int device, int peer) = 0;
  virtual Verdict try_fabric(int device) = 0;
  virtual std::unique_ptr<Gpu> open(int device) = 0;

 private:
  virtual Enumeration enumerate() = 0;

  std::once_flag started_;
  Enumeration enumeration_;
};

Driver& nvidia_driver();
Driver& amd_driver();

bool cuda_is_installed();
bool hip_is_loaded();

// AMD's in a process that has loaded HIP, or on a machine with AMD GPUs and no CUDA.
Driver& driver();

}  // namespace keel::topology
