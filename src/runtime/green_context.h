// A green context is a share of a GPU's multiprocessors. Its streams take the primary context's
// kernels, events and memory.
#pragma once

#include <optional>

#include "runtime/launch.h"

namespace keel::runtime {

// Nothing for a stream that has the whole device.
std::optional<int> green_multiprocessors(const Stream& stream);

// A default stream's handle means that of the thread's current context. If this is a green one, the
// handle means another stream in any other context, and so on any other thread.
bool is_green_default_stream(const Stream& stream);

}  // namespace keel::runtime
