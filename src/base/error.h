// Errors name the operator, the requirement and the value that broke it.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace keel {

// The caller's mistake, in an index. Python sees an IndexError.
struct BadIndex : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Any other mistake of the caller's. Python sees a ValueError.
template <typename... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw std::invalid_argument(fmt::format(message, std::forward<Args>(args)...));
}

// A fault of the machine or of this library. Python sees a RuntimeError.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw std::runtime_error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace keel
