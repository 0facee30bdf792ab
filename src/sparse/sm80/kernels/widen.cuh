// Widens a large input once, where otherwise every warp that reads it would. The result is float16,
// padded with zeros to whole runs, and has each run's groups in the order that layout.cuh gives.
#pragma once

#include "device/arithmetic.cuh"
#include "device/grid.cuh"
#include "sparse/sm80/arguments.h"
#include "sparse/sm80/kernels/layout.cuh"

namespace keel::sparse::sm80 {

template <class Input>
KEEL_DEVICE uint4 widen_groups(u32 first, u32 second) {
  const WidePairs early = Input::widen(first);
  const WidePairs late = Input::widen(second);
  return {early.low, early.high, late.low, late.high};
}

// A thread takes a chunk of the input, which is half of a run.
template <class Input>
KEEL_DEVICE void widen(const WideningArguments& arguments) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 chunks = ceil_div(arguments.columns, kRunColumns) * 2;
  const u64 index = u64{blockIdx.x} * kWideningThreads + threadIdx.x;
  const auto token = i64(index / chunks);
  const auto chunk = int(index % chunks);
  if (token >= arguments.tokens) return;

  const u8* row = static_cast<const u8*>(arguments.input.data) + token * arguments.input.row_stride;
  const int column = chunk * kChunkBytes;
  const uint4 groups =
      column < arguments.columns ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
  u8* wide_row = static_cast<u8*>(arguments.wide.data) + token * arguments.wide.row_stride;
  uint4* run = reinterpret_cast<uint4*>(wide_row) + chunk / 2 * 4;
  run[chunk % 2] = widen_groups<Input>(groups.x, groups.z);
  run[2 + chunk % 2] = widen_groups<Input>(groups.y, groups.w);
}

}  // namespace keel::sparse::sm80
