// A thread's share of a patch, and arithmetic on it.
#pragma once

#include "device/warp.cuh"
#include "rnn/sm80/arguments.h"

namespace keel::rnn::sm80 {

using namespace device;

// Rows lane / 4 and 8 further on, and four neighbouring units in each. Weights are permuted so that
// the tensor cores both give and take this layout: no value ever changes threads.
struct Patch {
  float values[2][4];
};

template <class Function, class... Patches>
KEEL_DEVICE Patch map(Function function, const Patches&... patches) {
  Patch result;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    result.values[i / 4][i % 4] = function(patches.values[i / 4][i % 4]...);
  return result;
}

KEEL_DEVICE Patch operator+(const Patch& a, const Patch& b) {
  return map([](float x, float y) { return x + y; }, a, b);
}

KEEL_DEVICE void operator+=(Patch& a, const Patch& b) { a = a + b; }

KEEL_DEVICE Patch operator-(const Patch& a, const Patch& b) {
  return map([](float x, float y) { return x - y; }, a, b);
}

KEEL_DEVICE Patch operator-(float a, const Patch& b) {
  return map([a](float y) { return a - y; }, b);
}

KEEL_DEVICE Patch operator*(const Patch& a, const Patch& b) {
  return map([](float x, float y) { return x * y; }, a, b);
}

KEEL_DEVICE Patch sigmoid(const Patch& a) {
  return map([](float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }, a);
}

KEEL_DEVICE Patch tanh(const Patch& a) {
  return map([](float x) { return tanhf(x); }, a);
}

// The derivatives, from the functions' results.
KEEL_DEVICE Patch sigmoid_slope(const Patch& result) { return result * (1 - result); }
KEEL_DEVICE Patch tanh_slope(const Patch& result) { return 1 - result * result; }

// A warp's patch or block in memory, in chunks of 16 bytes that neighbouring lanes own.
template <int kChunks>
struct Fragments {
  uint4 chunks[kChunks];

  static constexpr int kStride = kChunks * kWarpSize;

  KEEL_DEVICE static uint4* address(void* all, i64 index) {
    return static_cast<uint4*>(all) + index * kStride + lane_index();
  }

  KEEL_DEVICE static Fragments read(const uint4* from) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fragments.chunks[i] = from[i * kWarpSize];
    return fragments;
  }

  // Past L1, for what another thread block wrote.
  KEEL_DEVICE static Fragments read_fresh(const uint4* from) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fragments.chunks[i] = __ldcg(from + i * kWarpSize);
    return fragments;
  }

  KEEL_DEVICE void write(uint4* to) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) to[i * kWarpSize] = chunks[i];
  }
};

KEEL_DEVICE Patch read_patch(void* all, i64 index) {
  return __builtin_bit_cast(Patch, Fragments<2>::read(Fragments<2>::address(all, index)));
}

KEEL_DEVICE void write_patch(void* all, i64 index, const Patch& patch) {
  __builtin_bit_cast(Fragments<2>, patch).write(Fragments<2>::address(all, index));
}

}  // namespace keel::rnn::sm80
