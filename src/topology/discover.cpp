// From the vendor's survey of every GPU to the machine as this process sees it.
#include <algorithm>
#include <utility>

#include "keel/topology.h"
#include "topology/driver.h"
#include "topology/sysfs.h"

namespace keel::topology {
namespace {

// The one device that a test picks out.
template <class Test>
std::optional<size_t> only_match(const std::vector<Device>& devices, Test test) {
  if (std::ranges::count_if(devices, test) != 1) return std::nullopt;
  return std::ranges::find_if(devices, test) - devices.begin();
}

// By UUID, or else by PCI address, which the partitions of a GPU share.
std::optional<size_t> position_of(const Device& wanted, const std::vector<Device>& surveyed) {
  const auto by_uuid = only_match(surveyed, [&](const Device& device) {
    return !wanted.uuid.empty() && device.uuid == wanted.uuid;
  });
  if (by_uuid) return by_uuid;
  return only_match(surveyed, [&](const Device& device) {
    return !wanted.pci_address.empty() && device.pci_address == wanted.pci_address;
  });
}

// Adds to the survey any device that it missed, as it does all of them where there is no NVML.
Order match(const std::vector<Device>& enumerated, Topology& machine) {
  Order order;
  for (const Device& device : enumerated) {
    std::optional<size_t> position = position_of(device, machine.devices);
    if (!position || std::ranges::count(order.positions, position) != 0) {
      position = machine.devices.size();
      machine.devices.push_back(device);
    }
    order.positions.push_back(*position);
  }
  machine.links.resize(machine.devices.size());
  for (std::vector<Link>& row : machine.links) row.resize(machine.devices.size());
  return order;
}

Order ask_for_order(const Enumeration& enumeration, Topology& machine) {
  if (enumeration.status == Enumeration::Status::kRunning) {
    return match(enumeration.devices, machine);
  }
  const bool is_fault =
      enumeration.status == Enumeration::Status::kBroken && !machine.devices.empty();
  (is_fault ? machine.faults : machine.notes).push_back(enumeration.why_empty);
  return {{}, "the driver did not start"};
}

void keep_visible(const std::vector<size_t>& positions, Topology& machine) {
  const std::vector<Device> surveyed = std::exchange(machine.devices, {});
  const std::vector<std::vector<Link>> links = std::exchange(machine.links, {});
  for (const size_t from : positions) {
    machine.devices.push_back(surveyed[from]);
    machine.devices.back().index = std::ssize(machine.devices) - 1;
    std::vector<Link>& row = machine.links.emplace_back();
    for (const size_t to : positions) row.push_back(links[from][to]);
  }
  for (size_t position = 0; position < surveyed.size(); ++position) {
    if (std::ranges::count(positions, position) == 0) machine.hidden.push_back(surveyed[position]);
  }
}

void complete_links(Topology& machine) {
  for (size_t from = 0; from < machine.devices.size(); ++from) {
    machine.links[from][from] = {LinkKind::kSelf, 0, LinkKind::kSelf};
    for (size_t to = 0; to < machine.devices.size(); ++to) {
      Link& link = machine.links[from][to];
      if (link.pcie == LinkKind::kUnknown) {
        link.pcie = sysfs::pcie_path(machine.devices[from], machine.devices[to]);
      }
      if (link.kind == LinkKind::kUnknown) link.kind = link.pcie;
    }
  }
}

std::vector<Clique> cliques_of(const std::vector<Device>& devices) {
  std::vector<Clique> cliques;
  for (int position = 0; position < std::ssize(devices); ++position) {
    const Fabric& fabric = devices[position].fabric;
    if (fabric.state != FabricState::kReady) continue;
    auto clique = std::ranges::find_if(cliques, [&](const Clique& known) {
      return known.cluster == fabric.cluster && known.id == fabric.clique;
    });
    if (clique == cliques.end())
      clique = cliques.insert(clique, {fabric.cluster, fabric.clique, {}});
    clique->devices.push_back(position);
  }
  return cliques;
}

}  // namespace

Driver& driver() {
  static Driver& chosen =
      hip_is_loaded() || (!amd_driver().survey().devices.empty() && !cuda_is_installed())
          ? amd_driver()
          : nvidia_driver();
  return chosen;
}

Topology discover(bool start_driver) {
  Driver& vendor = driver();
  Topology machine = vendor.survey();
  const Order order = start_driver || vendor.is_running() ? ask_for_order(vendor.start(), machine)
                                                          : vendor.predict_order(machine.devices);
  for (Device& device : machine.devices) sysfs::complete(device);
  if (order.why_unknown.empty()) {
    keep_visible(order.positions, machine);
  } else if (!machine.devices.empty()) {
    machine.notes.push_back("the devices have no indices, since " + order.why_unknown);
  }
  complete_links(machine);
  machine.cliques = cliques_of(machine.devices);
  return machine;
}

}  // namespace keel::topology
