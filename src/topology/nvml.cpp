#include "topology/nvml.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "topology/nvml_api.h"
#include "topology/sysfs.h"

namespace keel::topology::nvml {
namespace {

using Mask = std::array<unsigned long, 128>;  // 8192 CPUs, as many as Linux runs.

// NVML counts its users, so this does not disturb another in the process.
class Session {
 public:
  Session() {
    if (const auto library = SharedLibrary::open("libnvidia-ml.so.1")) {
      api_.emplace(Api{*library});
      status_ = api_->init();
    }
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (status_ == kSuccess) api_->shutdown();
  }

  bool is_installed() const { return api_.has_value(); }
  Result status() const { return status_; }
  const Api& api() const { return *api_; }

  // Null if there is none.
  Handle find(const std::string& address) const {
    Handle gpu = nullptr;
    const bool found =
        status_ == kSuccess && api_->device_by_address(address.c_str(), &gpu) == kSuccess;
    return found ? gpu : nullptr;
  }

 private:
  std::optional<Api> api_;
  Result status_ = kDriverNotLoaded;
};

// The result of a function that writes it through its last parameter.
template <class Value, class Function, class... Arguments>
std::optional<Value> ask(Function* function, Arguments... arguments) {
  Value value{};
  if (function(arguments..., &value) != kSuccess) return std::nullopt;
  return value;
}

template <class Function, class... Arguments>
std::string ask_text(Function* function, Arguments... arguments) {
  std::array<char, kTextBytes + 1> text{};
  return function(arguments..., text.data(), kTextBytes) == kSuccess ? text.data() : "";
}

template <class Function, class... Arguments>
std::vector<int> ask_set(Function* function, Handle gpu, Arguments... arguments) {
  constexpr int kBits = std::numeric_limits<Mask::value_type>::digits;
  Mask mask{};
  std::vector<int> members;
  if (function(gpu, mask.size(), mask.data(), arguments...) != kSuccess) return members;
  for (int bit = 0; bit < kBits * std::ssize(mask); ++bit) {
    if ((mask[bit / kBits] >> (bit % kBits)) & 1) members.push_back(bit);
  }
  return members;
}

std::string address_in(const std::optional<PciInfo>& info) {
  return info ? sysfs::normal_address(info->address.data()) : "";
}

bool is_partitioned(const Api& api, Handle gpu) {
  unsigned current = 0;
  unsigned pending = 0;
  return api.mig_mode(gpu, &current, &pending) == kSuccess && current == kEnabled;
}

Fabric read_fabric(const Api& api, Handle gpu) {
  VersionedFabricInfo versioned;
  FabricInfo& info = versioned.info;
  Result result = api.versioned_fabric_info(gpu, &versioned);
  if (result != kSuccess && result != kNotSupported) result = api.fabric_info(gpu, &info);

  Fabric fabric;
  if (result == kNotSupported) fabric.state = FabricState::kAbsent;
  if (result != kSuccess) return fabric;
  switch (info.stage) {
    case kNoFabric:
      fabric.state = FabricState::kAbsent;
      break;
    case kNotStarted:
      fabric.state = FabricState::kNotStarted;
      break;
    case kInProgress:
      fabric.state = FabricState::kStarting;
      break;
    case kCompleted:
      if (info.status != kSuccess) {
        fabric.state = FabricState::kFailed;
      } else if (info.cluster == decltype(info.cluster){}) {
        fabric.state = FabricState::kAbsent;  // NVSwitch within one machine, as on an HGX H100.
      } else {
        fabric = {FabricState::kReady, uuid_text(info.cluster), info.clique};
      }
  }
  return fabric;
}

// What a MIG instance has of its own.
void identify(const Api& api, Handle handle, Device& device) {
  device.name = ask_text(api.name, handle);
  device.uuid = ask_text(api.uuid, handle);
  const auto memory = ask<MemoryInfo>(api.memory_info, handle);
  device.memory_bytes = memory ? std::optional<int64_t>(memory->total) : std::nullopt;
}

Device describe(const Api& api, Handle gpu) {
  Device device;
  identify(api, gpu, device);
  device.pci_address = address_in(ask<PciInfo>(api.pci_info, gpu));
  if (int major = 0, minor = 0; api.capability(gpu, &major, &minor) == kSuccess) {
    device.architecture = fmt::format("sm_{}{}", major, minor);
  }
  const std::vector<int> nodes = ask_set(api.memory_affinity, gpu, kNodeScope);
  if (nodes.size() == 1) device.numa_node = nodes.front();
  device.cpus = ask_set(api.cpu_affinity, gpu);
  device.pcie_generation = ask<unsigned>(api.pcie_generation, gpu);
  device.pcie_width = ask<unsigned>(api.pcie_width, gpu);
  device.pcie_max_width = ask<unsigned>(api.pcie_max_width, gpu);
  device.fabric = read_fabric(api, gpu);
  return device;
}

// A GPU, and where its active NVLinks lead.
struct Board {
  Handle handle;
  Device device;
  int links_to_switches = 0;
  std::vector<std::string> linked_addresses;
};

Board inspect(const Api& api, Handle gpu) {
  Board board{gpu, describe(api, gpu), 0, {}};
  for (unsigned link = 0; link < kMaxLinks; ++link) {
    if (ask<int>(api.link_state, gpu, link) != kEnabled) continue;
    std::string remote = address_in(ask<PciInfo>(api.link_remote, gpu, link));
    const auto type = ask<int>(api.link_remote_type, gpu, link);
    if (type ? type == kRemoteSwitch : sysfs::is_nvswitch(remote)) {
      ++board.links_to_switches;
    } else if (!remote.empty()) {
      board.linked_addresses.push_back(std::move(remote));
    }
  }
  return board;
}

LinkKind pcie_path(const Api& api, Handle from, Handle to) {
  switch (ask<int>(api.common_ancestor, from, to).value_or(-1)) {
    case kBoard:
    case kOneSwitch:
      return LinkKind::kPcieSwitch;
    case kManySwitches:
      return LinkKind::kPcieSwitches;
    case kHostBridge:
      return LinkKind::kHostBridge;
    case kNode:
      return LinkKind::kHostBridges;
    case kSystem:
      return LinkKind::kAcrossSockets;
    default:
      return LinkKind::kUnknown;
  }
}

Link link_between(const Api& api, const Board& from, const Board& to) {
  if (&from == &to) return {LinkKind::kSameGpu, 0, LinkKind::kSameGpu};
  const LinkKind pcie = pcie_path(api, from.handle, to.handle);
  if (const int direct = std::ranges::count(from.linked_addresses, to.device.pci_address)) {
    return {LinkKind::kNvlink, direct, pcie};
  }
  const Fabric& ours = from.device.fabric;
  const Fabric& theirs = to.device.fabric;
  const bool kept_apart = ours.state == FabricState::kReady && theirs.state == ours.state &&
                          (ours.cluster != theirs.cluster || ours.clique != theirs.clique);
  const int switched = std::min(from.links_to_switches, to.links_to_switches);
  if (switched > 0 && !kept_apart) return {LinkKind::kNvswitch, switched, pcie};
  return {pcie, 0, pcie};
}

std::vector<Board> find_boards(const Api& api, Topology& machine) {
  std::vector<Board> boards;
  unsigned count = 0;
  if (const Result result = api.device_count(&count); result != kSuccess) {
    machine.faults.push_back(
        fmt::format("NVML cannot count the GPUs: {}", api.error_string(result)));
    return boards;
  }
  for (unsigned index = 0; index < count; ++index) {
    Handle gpu = nullptr;
    if (const Result result = api.device_by_index(index, &gpu); result == kSuccess) {
      boards.push_back(inspect(api, gpu));
    } else {
      // A scheduler takes away the permission for the GPUs of other jobs.
      (result == kNoPermission ? machine.notes : machine.faults)
          .push_back(
              fmt::format("NVML cannot open its GPU {}: {}", index, api.error_string(result)));
    }
  }
  std::ranges::sort(boards, {}, [](const Board& board) { return board.device.pci_address; });
  return boards;
}

// The GPU itself, or else its MIG instances.
std::vector<Device> devices_of(const Api& api, const Board& board) {
  if (!is_partitioned(api, board.handle)) return {board.device};
  std::vector<Device> instances;
  const unsigned capacity = ask<unsigned>(api.mig_capacity, board.handle).value_or(0);
  for (unsigned slot = 0; slot < capacity; ++slot) {
    if (const auto handle = ask<Handle>(api.mig_instance, board.handle, slot)) {
      Device& instance = instances.emplace_back(board.device);
      identify(api, *handle, instance);
      instance.is_mig = true;
    }
  }
  return instances;
}

void list_devices(const Api& api, Topology& machine) {
  const std::vector<Board> boards = find_boards(api, machine);
  std::vector<const Board*> board_of;
  for (const Board& board : boards) {
    const std::vector<Device> devices = devices_of(api, board);
    if (devices.empty()) {
      machine.notes.push_back(fmt::format("the GPU at {} is in MIG mode and has no instance",
                                          board.device.pci_address));
    }
    machine.devices.insert(machine.devices.end(), devices.begin(), devices.end());
    board_of.insert(board_of.end(), devices.size(), &board);
  }
  for (const Board* from : board_of) {
    std::vector<Link>& row = machine.links.emplace_back();
    for (const Board* to : board_of) row.push_back(link_between(api, *from, *to));
  }
}

}  // namespace

Topology survey() {
  Topology machine;
  const Session session;
  if (!session.is_installed()) {
    machine.notes.emplace_back("NVML (libnvidia-ml.so.1) was not found");
    return machine;
  }
  const Api& api = session.api();
  if (session.status() != kSuccess) {
    // An image with NVIDIA's libraries in it may well run on a machine with no GPU.
    (session.status() == kDriverNotLoaded ? machine.notes : machine.faults)
        .push_back(fmt::format("NVML cannot start: {}", api.error_string(session.status())));
    return machine;
  }
  machine.driver_version = ask_text(api.driver_version);
  if (const auto version = ask<int>(api.cuda_version)) {
    machine.cuda_version = fmt::format("{}.{}", *version / 1000, *version % 1000 / 10);
  }
  list_devices(api, machine);
  return machine;
}

Fabric fabric_of(const std::string& address) {
  const Session session;
  Handle gpu = session.find(address);
  return gpu != nullptr ? read_fabric(session.api(), gpu) : Fabric{};
}

std::optional<std::string> peer_obstacle(const std::string& address, const std::string& peer) {
  const Session session;
  Handle from = session.find(address);
  Handle to = session.find(peer);
  if (from == nullptr || to == nullptr) return std::nullopt;
  const Api& api = session.api();
  if (is_partitioned(api, from) || is_partitioned(api, to)) return "MIG isolates its instances";
  switch (ask<int>(api.peer_status, from, to, kReadCapability).value_or(-1)) {
    case kChipsetUnsupported:
      return "the chipset does not carry peer traffic";
    case kGpuUnsupported:
      return "this model of GPU does not offer it";
    case kTopologyUnsupported:
      return "the PCIe path between them does not carry peer traffic";
    case kDisabledByKey:
      return "an option of the nvidia kernel module turns it off";
    default:
      return std::nullopt;
  }
}

std::string uuid_text(const std::array<unsigned char, 16>& bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  for (const size_t dash : {8, 13, 18, 23}) text.insert(dash, 1, '-');
  return text;
}

}  // namespace keel::topology::nvml
