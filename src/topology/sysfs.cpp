#include "topology/sysfs.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include "base/environment.h"

namespace keel::topology::sysfs {
namespace {

using Path = std::filesystem::path;
using Properties = std::map<std::string, uint64_t>;

constexpr uint64_t kXgmiLinkType = 11;  // HSA_IOLINK_TYPE_XGMI

Path root() { return from_environment("TORCHKEEL_SYSTEM_ROOT", "/"); }

Path slot_of(const std::string& address) { return root() / "sys/bus/pci/devices" / address; }

std::string first_line(const Path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

std::optional<int> number_in(const Path& file, int least) {
  int number = 0;
  if (std::ifstream(file) >> number && number >= least) return number;
  return std::nullopt;
}

// From the likes of "0-23,48-71".
std::vector<int> cpus_in(const Path& file) {
  std::vector<int> cpus;
  std::ifstream text(file);
  for (int first = 0; text >> first; text.ignore()) {
    int last = first;
    if (text.peek() == '-') text.ignore() >> last;
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

// The host bridge ("pci0000:00"), then each bridge below it, down to the device's own.
std::vector<std::string> bridges_above(const std::string& address) {
  std::error_code missing;
  std::vector<std::string> bridges;
  if (address.empty()) return bridges;
  const Path devices = std::filesystem::canonical(root() / "sys/devices", missing);
  const Path slot = std::filesystem::canonical(slot_of(address), missing);
  for (const Path& part : slot.parent_path().lexically_relative(devices)) {
    if (!bridges.empty() || part.native().starts_with("pci")) bridges.push_back(part);
  }
  return bridges;
}

Properties properties_in(const Path& folder) {
  Properties properties;
  std::ifstream text(folder / "properties");
  std::string name;
  for (uint64_t value = 0; text >> name >> value;) properties[name] = value;
  return properties;
}

// The folders 0, 1, 2 and so on.
std::vector<Path> numbered_folders(const Path& parent) {
  std::vector<Path> folders;
  while (access((parent / std::to_string(folders.size())).c_str(), F_OK) == 0) {
    folders.push_back(parent / std::to_string(folders.size()));
  }
  return folders;
}

Device describe_node(const Path& folder, Properties& node) {
  const uint64_t location = node["location_id"];
  const uint64_t target = node["gfx_target_version"];
  Device device;
  // The partitions of a GPU are numbered in the bits of the PCI function.
  device.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", node["domain"], location >> 8 & 0xff,
                                   location >> 3 & 0x1f);
  device.architecture =
      fmt::format("gfx{}{:x}{:x}", target / 10000, target / 100 % 100, target % 100);
  device.name = first_line(slot_of(device.pci_address) / "product_name");
  if (device.name.empty()) device.name = "AMD " + device.architecture;
  if (node["unique_id"] != 0) device.uuid = fmt::format("GPU-{:016x}", node["unique_id"]);
  if (const uint64_t bytes = properties_in(folder / "mem_banks/0")["size_in_bytes"]) {
    device.memory_bytes = bytes;
  }
  device.fabric.state = FabricState::kAbsent;
  return device;
}

}  // namespace

std::string normal_address(const char* text) {
  std::istringstream fields(text);
  uint32_t domain = 0;
  uint32_t bus = 0;
  uint32_t slot = 0;
  uint32_t function = 0;
  char separator = 0;
  fields >> std::hex >> domain >> separator >> bus >> separator >> slot >> separator >> function;
  return fields ? fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, slot, function) : "";
}

void complete(Device& device) {
  const Path slot = slot_of(device.pci_address);
  if (!device.numa_node) device.numa_node = number_in(slot / "numa_node", 0);
  if (device.cpus.empty()) device.cpus = cpus_in(slot / "local_cpulist");
  if (!device.pcie_width && !device.pcie_max_width) {
    device.pcie_width = number_in(slot / "current_link_width", 1);
    device.pcie_max_width = number_in(slot / "max_link_width", 1);
  }
}

LinkKind pcie_path(const Device& from, const Device& to) {
  const std::vector<std::string> ours = bridges_above(from.pci_address);
  const std::vector<std::string> theirs = bridges_above(to.pci_address);
  if (!from.pci_address.empty() && from.pci_address == to.pci_address) return LinkKind::kSameGpu;
  if (ours.empty() || theirs.empty()) return LinkKind::kUnknown;
  if (from.numa_node != to.numa_node) return LinkKind::kAcrossSockets;

  const size_t shared = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
  if (shared == 0) return LinkKind::kHostBridges;
  if (shared == 1) return LinkKind::kHostBridge;
  // Below the switch that they share, each has at least a port of that switch to itself.
  const bool is_one_switch = std::max(ours.size(), theirs.size()) <= shared + 1;
  return is_one_switch ? LinkKind::kPcieSwitch : LinkKind::kPcieSwitches;
}

bool is_nvswitch(const std::string& address) {
  return first_line(slot_of(address) / "vendor") == "0x10de" &&
         first_line(slot_of(address) / "class") == "0x068000";
}

Topology survey_kfd() {
  Topology machine;
  machine.vendor = Vendor::kAmd;
  machine.driver_version = first_line(root() / "sys/module/amdgpu/version");
  const std::vector<Path> folders = numbered_folders(root() / "sys/class/kfd/kfd/topology/nodes");
  if (folders.empty()) machine.notes.emplace_back("the amdgpu kernel driver is not loaded");

  std::vector<size_t> nodes;
  for (size_t number = 0; number < folders.size(); ++number) {
    Properties node = properties_in(folders[number]);
    if (node["simd_count"] == 0) continue;  // A CPU, or a GPU that a cgroup denies.
    Device device = describe_node(folders[number], node);
    const Path render_node = root() / fmt::format("dev/dri/renderD{}", node["drm_render_minor"]);
    if (access(render_node.c_str(), R_OK | W_OK) == 0) {
      nodes.push_back(number);
      machine.devices.push_back(std::move(device));
    } else {
      machine.notes.push_back(fmt::format("the GPU at {} is left out, since {} cannot be opened",
                                          device.pci_address, render_node.c_str()));
    }
  }

  for (const size_t number : nodes) {
    std::vector<Link>& row = machine.links.emplace_back(nodes.size());
    for (const Path& folder : numbered_folders(folders[number] / "io_links")) {
      Properties link = properties_in(folder);
      const auto other = std::ranges::find(nodes, link["node_to"]);
      if (link["type"] == kXgmiLinkType && other != nodes.end()) {
        row[other - nodes.begin()].kind = LinkKind::kXgmi;
      }
    }
  }
  return machine;
}

}  // namespace keel::topology::sysfs
