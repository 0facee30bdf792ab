// What no GPU back end can run.
#pragma once

#include <optional>
#include <string>

#include "attention/problem.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// The limits that hold for decoding too.
std::optional<std::string> why_not_inputs(const Problem& problem, const runtime::DeviceInfo& device,
                                          int most_key_dim);

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);
std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
