// The errors for wrong values inside tensors, which only a back end sees.
#pragma once

#include <string>

#include "device/fault.h"

namespace keel {

// Names the operator, the requirement and the value.
std::string describe(const device::Fault& fault);

// Throws std::invalid_argument. A CPU back end calls it where a kernel calls device::report.
[[noreturn]] void throw_fault(const device::Fault& fault);

}  // namespace keel
