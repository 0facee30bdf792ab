// What NVML knows. Each call starts it and shuts it down, which leaves nothing for a fork to break.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "keel/topology.h"

namespace keel::topology::nvml {

// Every GPU in PCI order, with MIG instances in place of their GPU.
Topology survey();

// These take PCI addresses, since NVML's indices are not CUDA's.
Fabric fabric_of(const std::string& address);
std::optional<std::string> peer_obstacle(const std::string& address, const std::string& peer);

// With its dashes, and no prefix.
std::string uuid_text(const std::array<unsigned char, 16>& bytes);

}  // namespace keel::topology::nvml
