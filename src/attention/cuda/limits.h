// What no GPU back end can run.
#pragma once

#include <optional>
#include <string>

#include "attention/problem.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// Of 16-bit heads on tensor cores: rows of 16 bytes, which copies move whole.
inline constexpr int kHeadDimStep = 8;

// The limits that hold for decoding too. Head dimensions must be multiples of `step`.
std::optional<std::string> why_not_inputs(const Problem& problem, int step,
                                          const runtime::DeviceInfo& device);

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);
std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
