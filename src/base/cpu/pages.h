// Memory that is about to be written for the first time.
#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstdint>

namespace keel {

// Has the kernel map the pages in one call, which costs far less than a fault for each. It changes
// no byte. Where it is refused, as before Linux 5.14, the faults simply happen.
inline void map_pages(void* data, int64_t bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  constexpr int64_t kPageBytes = 4096;
  constexpr int64_t kWorthACall = 16 * kPageBytes;
  if (bytes < kWorthACall) return;
  const auto skipped = static_cast<int64_t>(-std::bit_cast<uintptr_t>(data) % kPageBytes);
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kPageBytes * kPageBytes,
          kPopulateWrite);
}

}  // namespace keel
