// Enough of CUDA for the host's compiler to run kernels that use no PTX. Thread blocks run one
// after another. Their threads are fibres, which take turns from one barrier to the next.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): CUDA chose the names.
#define __device__
#define __forceinline__ inline
#define __shared__ static

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline uint2 threadIdx;
inline uint2 blockIdx;

namespace keel::host_cuda {

inline constexpr unsigned kMostThreads = 256;

inline ucontext_t scheduler;
inline std::array<ucontext_t, kMostThreads> fibres;
inline std::array<bool, kMostThreads> has_exited;
inline const std::function<void()>* kernel;
inline std::array<unsigned long long, kMostThreads> exchanged;

inline void run_thread() {
  (*kernel)();
  has_exited[threadIdx.x] = true;
}

inline void start_thread(unsigned thread) {
  constexpr size_t kStackBytes = 32 << 10;
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  ucontext_t& fibre = fibres.at(thread);
  getcontext(&fibre);
  fibre.uc_stack = {.ss_sp = &stacks[thread * kStackBytes], .ss_flags = 0, .ss_size = kStackBytes};
  fibre.uc_link = &scheduler;
  makecontext(&fibre, run_thread, 0);
  has_exited[thread] = false;
}

inline void launch(unsigned blocks, unsigned threads, const std::function<void()>& body) {
  kernel = &body;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    exchanged = {};
    has_exited.fill(true);
    for (unsigned thread = 0; thread < threads; ++thread) start_thread(thread);
    while (std::ranges::count(has_exited, false) > 0) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (!has_exited[threadIdx.x]) swapcontext(&scheduler, &fibres[threadIdx.x]);
      }
    }
  }
}

}  // namespace keel::host_cuda

using std::max;
using std::min;

inline void __syncthreads() {
  swapcontext(&keel::host_cuda::fibres[threadIdx.x], &keel::host_cuda::scheduler);
}

// Collectives work only if the whole block calls them.
template <class Read>
auto exchange(unsigned long long value, Read read) {
  keel::host_cuda::exchanged[threadIdx.x] = value;
  __syncthreads();
  const auto result = read(keel::host_cuda::exchanged);
  __syncthreads();
  return result;
}

inline int __syncthreads_or(bool vote) {
  return exchange(vote ? 1 : 0, [](auto& votes) { return std::ranges::count(votes, 1) > 0; });
}

inline unsigned long long __shfl_up_sync(unsigned /*lanes*/, unsigned long long value,
                                         unsigned step) {
  return exchange(value, [&](auto& values) {
    return values[threadIdx.x - (threadIdx.x % 32 >= step ? step : 0)];
  });
}

inline unsigned atomicAdd(unsigned* counter, unsigned step) { return (*counter += step) - step; }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t{high} << 32 | low) << (shift % 32)) >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    result |= ((bytes >> (8 * ((selector >> (4 * i)) % 8))) % 256) << (8 * i);
  }
  return result;
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
