// Cuts a loop into parts for the threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "keel/context.h"

namespace keel {

inline int thread_count(const Context& context) { return std::max(context.threads, 1); }

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// One of the parts of [0, total). All but the last have `size` elements.
inline Range part_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(size, total - index * size)};
}

// A `parallel_for` whose task is `body(part, worker)`, for each of those parts.
template <typename Body>
void parallel_for_parts(const Context& context, int64_t total, int64_t size, const Body& body) {
  parallel_for(context, ceil_div(total, size),
               [&](int64_t task, int worker) { body(part_of(total, size, task), worker); });
}

}  // namespace keel
