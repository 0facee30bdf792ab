// The error for memory that ran out. A later or smaller call may succeed.
#pragma once

#include <utility>

#include "base/error.h"

namespace keel {

// Python knows it by its first words, and sees torch's own OutOfMemoryError.
template <typename... Args>
[[noreturn]] void fail_for_memory(fmt::format_string<Args...> message, Args&&... args) {
  fail("torchkeel: out of memory: {}", fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace keel
