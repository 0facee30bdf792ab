// CUDA source to cubin, through the kernel cache. Needs NVRTC but no GPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace keel::jit {

struct Source {
  std::string name;          // For messages and profilers.
  std::string text;          // May include the embedded headers, by their paths under src/.
  std::string architecture;  // As in "sm_90a".
};

struct Binary {
  std::vector<char> cubin;
  std::string log;    // NVRTC's warnings and ptxas's resource report.
  std::string ptx{};  // Empty if it comes from the cache.
};

// Reads the disk cache, or compiles and writes to it. A compile error throws, with the log.
// TORCHKEEL_LINE_INFO=1 adds line information, and kept_files.h has the other switch for debugging.
Binary compile(const Source& source);

struct Statistics {
  int64_t compiles = 0;
  int64_t disk_hits = 0;
};

// Counts for this process.
Statistics statistics();

}  // namespace keel::jit
