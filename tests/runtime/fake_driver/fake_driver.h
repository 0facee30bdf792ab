// A libcuda.so.1 with two made-up GPUs. It enforces the real one's rules on contexts, capture, lazy
// loading, cooperative launches and shared memory, and records what it is asked to do.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace keel::fake_driver {

inline constexpr int kSharedBytes = 232448;
inline constexpr int kStaticSharedBytes = 1024;  // Of every kernel.

// The first GPU has one green context.
inline constexpr int kGreenMultiprocessors = 16;
CUcontext green_context();
CUstream green_stream();

struct Launch {
  std::string kernel;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  void* stream = nullptr;
  int64_t argument = 0;
};

struct EncodedMap {
  CUtensorMapDataType type{};
  void* data = nullptr;
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> stride_bytes;
  std::vector<uint32_t> box;
  CUtensorMapSwizzle swizzle{};
};

struct State {
  bool capturing = false;
  int attribute_queries = 0;
  int context_pushes = 0;
  void* memset_stream = nullptr;
  void* copy_stream = nullptr;
  bool busy = false;  // No event passes until one is waited for.
  int pinned_blocks = 0;
  int mapped_blocks = 0;
  std::array<bool, 2> has_context{};
  std::function<void()> queued_work;  // It runs when the host waits for a device.
  int events = 0;
  // How many more modules or functions fit in the GPU's memory.
  std::optional<int> loads_left;
  int unused_modules = 0;  // Loaded, with no function.
  bool launched_on_green = false;
  int launches = 0;
  Launch launch;
  EncodedMap map;
};

State& state();

// The device of the calling thread's current context, or -1.
int current_device();

}  // namespace keel::fake_driver
