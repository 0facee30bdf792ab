// The private operators of python/torchkeel/topology. Enumerations travel as their numbers.
#include "keel/topology.h"

#include <cstdint>
#include <optional>

#include "json.h"
#include "operators.h"
#include "text.h"

// nlohmann/json finds these in the namespace of their types.
namespace keel::topology {

using torch_binding::Json;
using torch_binding::unless_empty;

void to_json(Json& json, const Answer& answer) { json = unless_empty(answer.why_not); }

void to_json(Json& json, const Link& link) { json = {link.kind, link.nvlinks, link.pcie}; }

void to_json(Json& json, const Clique& clique) {
  json = {unless_empty(clique.cluster), clique.id, clique.devices};
}

void to_json(Json& json, const Transfer& transfer) {
  json = {transfer.source, transfer.destination, transfer.through_host, transfer.bytes_per_second,
          transfer.latency_seconds};
}

void to_json(Json& json, const Device& device) {
  json = {{"index", unless_empty(device.index)},
          {"name", device.name},
          {"uuid", unless_empty(device.uuid)},
          {"pci_address", unless_empty(device.pci_address)},
          {"architecture", unless_empty(device.architecture)},
          {"is_mig", device.is_mig},
          {"memory_bytes", unless_empty(device.memory_bytes)},
          {"numa_node", unless_empty(device.numa_node)},
          {"cpus", device.cpus},
          {"pcie_generation", unless_empty(device.pcie_generation)},
          {"pcie_width", unless_empty(device.pcie_width)},
          {"pcie_max_width", unless_empty(device.pcie_max_width)},
          {"fabric", device.fabric.state}};
}

void to_json(Json& json, const Topology& machine) {
  json = {{"vendor", machine.vendor},
          {"driver_version", unless_empty(machine.driver_version)},
          {"cuda_version", unless_empty(machine.cuda_version)},
          {"devices", machine.devices},
          {"links", machine.links},
          {"cliques", machine.cliques},
          {"hidden", machine.hidden},
          {"notes", machine.notes},
          {"faults", machine.faults}};
}

}  // namespace keel::topology

namespace keel::torch_binding {
namespace {

MaybeTensor reason_of(topology::Answer answer) {
  if (answer) return std::nullopt;
  return tensor_of(answer.why_not);
}

int64_t count_gpus() { return topology::device_count(); }

MaybeTensor why_not_peer(int64_t device, int64_t peer, bool verify) {
  return reason_of(topology::can_access_peer(device, peer, verify));
}

MaybeTensor why_not_fabric(int64_t device) { return reason_of(topology::fabric_supported(device)); }

Tensor peer_matrix(bool verify) { return json_tensor(topology::peer_matrix(verify)); }

Tensor discover(bool start_driver) { return json_tensor(topology::discover(start_driver)); }

Tensor measure_transfers() { return json_tensor(topology::measure()); }

}  // namespace

KEEL_REGISTER(as_operator<count_gpus>("_count_gpus"), as_operator<why_not_peer>("_why_not_peer"),
              as_operator<why_not_fabric>("_why_not_fabric"),
              as_operator<peer_matrix>("_peer_matrix"),
              as_operator<topology::enable_peer_access>("_enable_peer_access"),
              as_operator<discover>("_discover"),
              as_operator<measure_transfers>("_measure_transfers"))

}  // namespace keel::torch_binding
