// The private operators of python/torchkeel/topology. Enumerations travel as their numbers.
#include "keel/topology.h"

#include <fmt/format.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "boxed.h"
#include "text.h"

namespace keel::torch_binding {
namespace {

// The members of a class can call each other in any order, as nested values need.
struct TopologyJson {
  static std::string of(std::string_view text) { return text.empty() ? "null" : json_of(text); }
  static std::string of(int64_t number) { return std::to_string(number); }

  template <class Value>
  static std::string of(const std::optional<Value>& value) {
    return value ? of(*value) : "null";
  }

  template <class Value>
  static std::string of(const std::vector<Value>& values) {
    std::vector<std::string> items;
    items.reserve(values.size());
    for (const Value& value : values) items.push_back(of(value));
    return json_array(items);
  }

  static std::string of(const topology::Answer& answer) { return of(answer.why_not); }

  static std::string of(const topology::Link& link) {
    return fmt::format("[{},{},{}]", static_cast<int>(link.kind), link.nvlinks,
                       static_cast<int>(link.pcie));
  }

  static std::string of(const topology::Clique& clique) {
    return fmt::format("[{},{},{}]", of(clique.cluster), clique.id, of(clique.devices));
  }

  static std::string of(const topology::Transfer& transfer) {
    return fmt::format("[{},{},{},{},{}]", transfer.source, transfer.destination,
                       transfer.through_host, transfer.bytes_per_second, transfer.latency_seconds);
  }

  static std::string of(const topology::Device& device) {
    return fmt::format(
        R"({{"index":{},"name":{},"uuid":{},"pci_address":{},"architecture":{},"is_mig":{},)"
        R"("memory_bytes":{},"numa_node":{},"cpus":{},"pcie_generation":{},"pcie_width":{},)"
        R"("pcie_max_width":{},"fabric":{}}})",
        of(device.index), json_of(device.name), of(device.uuid), of(device.pci_address),
        of(device.architecture), device.is_mig, of(device.memory_bytes), of(device.numa_node),
        of(device.cpus), of(device.pcie_generation), of(device.pcie_width),
        of(device.pcie_max_width), static_cast<int>(device.fabric.state));
  }

  static std::string of(const topology::Topology& machine) {
    return fmt::format(
        R"({{"vendor":{},"driver_version":{},"cuda_version":{},"devices":{},"links":{},)"
        R"("cliques":{},"hidden":{},"notes":{},"faults":{}}})",
        static_cast<int>(machine.vendor), of(machine.driver_version), of(machine.cuda_version),
        of(machine.devices), of(machine.links), of(machine.cliques), of(machine.hidden),
        of(machine.notes), of(machine.faults));
  }
};

MaybeTensor reason_of(topology::Answer answer) {
  if (answer) return std::nullopt;
  return tensor_of(answer.why_not);
}

int64_t count_gpus() { return topology::device_count(); }

MaybeTensor why_not_peer(int64_t device, int64_t peer, bool verify) {
  return reason_of(topology::can_access_peer(device, peer, verify));
}

MaybeTensor why_not_fabric(int64_t device) { return reason_of(topology::fabric_supported(device)); }

Tensor peer_matrix(bool verify) {
  return tensor_of(TopologyJson::of(topology::peer_matrix(verify)));
}

Tensor discover(bool start_driver) {
  return tensor_of(TopologyJson::of(topology::discover(start_driver)));
}

Tensor measure_transfers() { return tensor_of(TopologyJson::of(topology::measure())); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def("_count_gpus() -> int");
  library.def("_why_not_peer(int device, int peer, bool verify) -> Tensor?");
  library.def("_why_not_fabric(int device) -> Tensor?");
  library.def("_peer_matrix(bool verify) -> Tensor");
  library.def("_enable_peer_access(int device, int peer) -> ()");
  library.def("_discover(bool start_driver) -> Tensor");
  library.def("_measure_transfers() -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_count_gpus", KEEL_BOX(&count_gpus));
  library.impl("_why_not_peer", KEEL_BOX(&why_not_peer));
  library.impl("_why_not_fabric", KEEL_BOX(&why_not_fabric));
  library.impl("_peer_matrix", KEEL_BOX(&peer_matrix));
  library.impl("_enable_peer_access", KEEL_BOX(&topology::enable_peer_access));
  library.impl("_discover", KEEL_BOX(&discover));
  library.impl("_measure_transfers", KEEL_BOX(&measure_transfers));
}

}  // namespace keel::torch_binding
