// The errors for wrong values inside tensors, which only a back end sees.
#pragma once

#include <string>
#include <string_view>

#include "device/fault.h"

namespace keel {

// Names the operator, the requirement and the value.
std::string describe(const device::Fault& fault);

// Throws std::invalid_argument, with `remark` after the description. A CPU back end calls it where
// a kernel calls device::report.
[[noreturn]] void throw_fault(const device::Fault& fault, std::string_view remark = "");

inline void throw_if_any(const device::Fault& fault) {
  if (fault.kind != device::FaultKind::kNone) throw_fault(fault);
}

}  // namespace keel
