// Loading and launching GPU code. Every driver call is checked, and each runs in the context
// that ContextScope chooses, whatever the calling thread has current. All are legal during graph
// capture.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace keel::runtime {

struct Stream {
  int device = 0;
  void* handle = nullptr;
};

inline constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;  // In a grid.

struct LaunchShape {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;  // Dynamic shared memory, up to the device's opt-in limit.
  unsigned cluster = 1;       // Blocks in a cluster.
  // May start before the stream's previous kernel ends. It must call await_previous_kernel() before
  // it touches global memory.
  bool starts_early = false;
  bool cooperative = false;  // All blocks run at once, so they may wait for each other.
};

// One entry point of a loaded module. It takes a single struct, by value.
class Kernel {
 public:
  Kernel() = default;
  Kernel(void* function, std::string name) : function_(function), name_(std::move(name)) {}

  void launch(const LaunchShape& shape, const Stream& stream, const void* arguments) const;

 private:
  void* function_ = nullptr;
  std::string name_;
};

// A cubin on one device. A kernel stays loaded for the life of the process, since a captured graph
// may still refer to it. Copies share their kernels, and are safe from many threads.
class Module {
 public:
  Module(int device, std::span<const char> cubin);

  // Loads an extern "C" kernel, and lets it use all of the device's shared memory. If that fails,
  // as on a full GPU, the next call starts afresh.
  Kernel kernel(const std::string& name) const;

 private:
  class Loader;

  std::shared_ptr<Loader> loader_;
};

void fill_bytes(void* data, unsigned char value, size_t bytes, const Stream& stream);

}  // namespace keel::runtime
