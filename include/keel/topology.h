// Which GPUs can reach each other, and by what. See docs/reference/topology.md.
//
// There is nothing to initialise, and every function is safe from many threads. A device is an
// index as CUDA or HIP counts. One out of range throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace keel::topology {

enum class Vendor : uint8_t { kNvidia, kAmd };

// From the nearest to the farthest.
enum class LinkKind : uint8_t {
  kSelf,
  kSameGpu,  // Two partitions of one GPU.
  kNvlink,
  kNvswitch,
  kXgmi,
  kPcieSwitch,
  kPcieSwitches,
  kHostBridge,
  kHostBridges,  // Of one NUMA node.
  kAcrossSockets,
  kUnknown,
};

struct Link {
  LinkKind kind = LinkKind::kUnknown;  // Of the fastest path.
  int nvlinks = 0;
  LinkKind pcie = LinkKind::kUnknown;  // Of the path over PCIe, whether or not there is a faster.

  bool operator==(const Link&) const = default;
};

enum class FabricState : uint8_t { kUnknown, kAbsent, kNotStarted, kStarting, kFailed, kReady };

// A GPU's place in an NVLink fabric. A ready fabric may still refuse this process its memory.
struct Fabric {
  FabricState state = FabricState::kUnknown;
  std::string cluster;  // This and `clique` are set once it is ready.
  uint32_t clique = 0;
};

// What the driver does not tell is left empty.
struct Device {
  std::optional<int> index;
  std::string name;
  std::string uuid;          // As CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES takes it.
  std::string pci_address;   // "0000:3b:00.0"
  std::string architecture;  // "sm_90" or "gfx942"
  bool is_mig = false;
  std::optional<int64_t> memory_bytes;
  std::optional<int> numa_node;
  std::vector<int> cpus;               // Those nearest to it.
  std::optional<int> pcie_generation;  // The highest that the GPU and its slot share.
  std::optional<int> pcie_width;
  std::optional<int> pcie_max_width;
  Fabric fabric;
};

// GPUs that can share memory over the fabric, with each other and with their clique elsewhere.
struct Clique {
  std::string cluster;
  uint32_t id = 0;
  std::vector<int> devices;  // Positions in Topology::devices.
};

struct Topology {
  Vendor vendor = Vendor::kNvidia;
  std::string driver_version;
  std::string cuda_version;  // The newest that the driver runs.

  // Those that the process can use, so that devices[i].index is i. If only a running driver could
  // tell which they are, all are listed with no index, and a note says why.
  std::vector<Device> devices;
  std::vector<std::vector<Link>> links;  // By position in `devices`.
  std::vector<Clique> cliques;
  std::vector<Device> hidden;  // Left out by CUDA_VISIBLE_DEVICES or its kin.

  std::vector<std::string> notes;   // Why something is missing above.
  std::vector<std::string> faults;  // What is installed but broken.
};

// Looks at the machine afresh. It leaves CUDA and HIP alone, so a later fork is safe, unless
// `start_driver` is set.
Topology discover(bool start_driver = false);

// Everything below starts CUDA or HIP.

struct Answer {
  std::string_view why_not;  // Empty for yes. It lasts as long as the process.

  explicit operator bool() const { return why_not.empty(); }
};

// Zero if there is no driver.
int device_count();

// Whether `device` can read and write the memory of `peer`. Cached.
//
// With `verify`, a pattern is also copied both ways and compared, in contexts that are then given
// back. A pair that fails is a no from then on, with or without `verify`.
Answer can_access_peer(int64_t device, int64_t peer, bool verify = false);

// can_access_peer of every [device][peer].
std::vector<std::vector<Answer>> peer_matrix(bool verify = false);

// Lets `device` address the memory of `peer`, for good, and gives just those two a context. It may
// be enabled already. Throws std::runtime_error with the reason if it cannot be.
void enable_peer_access(int64_t device, int64_t peer);

// Whether this process can allocate, export and import the device's memory by fabric handle.
// Cached, unless the fabric is still to start.
Answer fabric_supported(int64_t device);

inline constexpr int kHost = -1;

struct Transfer {
  int source = kHost;  // The host's memory is pinned.
  int destination = kHost;
  bool through_host = false;  // Between two GPUs with no peer access.
  double bytes_per_second = 0;
  double latency_seconds = 0;  // To queue a copy of a few bytes and see it finish.
};

// Times copies between each two devices, within each, and between each and the host.
std::vector<Transfer> measure();

}  // namespace keel::topology
