// Turns lists of blocks into states. A thread block takes one row of the mask at a time.
#pragma once

#include "attention/block_list_arguments.h"
#include "attention/cuda/arguments.h"
#include "device/fault.cuh"

namespace keel::attention::cuda {

using namespace device;

KEEL_DEVICE void read_lists(const BlockListArguments& lists) {
  const auto record = [&](FaultKind kind, i64 value, i64 size) {
    report(lists.faults, kind, value, size);
  };
  for (i64 row = blockIdx.x; row < lists.rows; row += gridDim.x) {
    for (i64 column = threadIdx.x; column < lists.columns; column += kSupportThreads) {
      lists.states[row * lists.columns + column] = 0;
    }
    // Each step overwrites what other threads wrote in the one before.
    __syncthreads();
    lists.mark(lists.partial, row, threadIdx.x, kSupportThreads, record);
    __syncthreads();
    lists.mark(lists.full, row, threadIdx.x, kSupportThreads, record);
  }
}

}  // namespace keel::attention::cuda
