// How an operator refuses a call that none of its back ends can take.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/error.h"
#include "keel/tensor.h"

namespace keel {

// `why_not` is the back end's answer about this call.
inline void require_backend(std::string_view op, std::string_view backend,
                            const std::optional<std::string>& why_not) {
  if (!why_not) return;
  throw std::invalid_argument(
      fmt::format("{}: the {} back end cannot run this call: {}", op, backend, *why_not));
}

[[noreturn]] inline void reject_without_cuda(std::string_view op, Device device) {
  throw std::invalid_argument(fmt::format(
      "{}: the device must be the CPU, since torchkeel was built without CUDA, got cuda:{}", op,
      device.index));
}

}  // namespace keel
