// Writes to memory that the GPU will read, and leaves it out of the host's caches. The GPU fetches
// bytes at about half the speed while they are in a core's cache.
#pragma once

#include <cstdint>
#include <span>

namespace keel::jpeg::cuda {

// The size and the address of `target` are multiples of 16.
void write_through(std::span<const uint8_t> bytes, uint8_t* target);

// Until this thread calls it, no other thread or device can count on what it has written through.
void finish_writing_through();

}  // namespace keel::jpeg::cuda
