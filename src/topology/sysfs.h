// What Linux says about GPUs, under TORCHKEEL_SYSTEM_ROOT if that is set. A sandbox may say
// nothing.
#pragma once

#include <string>

#include "keel/topology.h"

namespace keel::topology::sysfs {

// A PCI address as Linux spells it, or empty if `text` is none.
std::string normal_address(const char* text);

// Sets whichever of the NUMA node, the CPUs and the PCIe widths are still missing.
void complete(Device& device);

LinkKind pcie_path(const Device& from, const Device& to);

bool is_nvswitch(const std::string& address);

// The AMD GPUs that this process may open, in the kernel's order.
Topology survey_kfd();

}  // namespace keel::topology::sysfs
