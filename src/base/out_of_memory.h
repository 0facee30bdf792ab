// The error for memory that ran out. A later or smaller call may succeed.
#pragma once

#include <string_view>
#include <utility>

#include "base/error.h"

namespace keel {

// Python knows it by its first words, and sees torch's own OutOfMemoryError.
template <typename... Args>
[[noreturn]] void fail_for_memory(fmt::format_string<Args...> message, Args&&... args) {
  fail("torchkeel: out of memory: {}", fmt::format(message, std::forward<Args>(args)...));
}

// An allocator also fails after a kernel's fault or a broken graph capture, which no smaller call
// mends. `cause` is its own message, or empty where that is not to be had.
[[noreturn]] inline void fail_to_allocate(std::string_view what, std::string_view cause) {
  if (cause.empty()) fail_for_memory("could not allocate {}", what);
  for (const std::string_view sign : {"out of memory", "allocate memory", "bad_alloc"}) {
    if (cause.find(sign) != std::string_view::npos) {
      fail_for_memory("could not allocate {}: {}", what, cause);
    }
  }
  fail("torchkeel: could not allocate {}: {}", what, cause);
}

}  // namespace keel
