// What no GPU back end can run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/problem.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

// These two hold for decoding too.
std::optional<std::string> why_not(const Program& program, int64_t queries, int64_t keys,
                                   const runtime::DeviceInfo& device);
std::optional<std::string> why_not(DType dtype);

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);
std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
