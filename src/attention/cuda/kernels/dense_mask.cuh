// A thread block takes a block of the mask. It first looks along a diagonal, which settles a bias
// and most partial blocks, so that only the uniform blocks are read whole.
#pragma once

#include "attention/cuda/arguments.h"
#include "attention/dense_mask_arguments.h"
#include "device/basics.cuh"

namespace keel::attention::cuda {

using namespace device;

KEEL_DEVICE Findings of_all_threads(Findings own) {
  return {__syncthreads_or(own.has_kept) != 0, __syncthreads_or(own.has_dropped) != 0};
}

template <class Bits>
KEEL_DEVICE void read_dense_mask(const DenseMaskArguments& mask) {
  constexpr int kWarps = kSupportThreads / kWarpSize;
  for (i64 index = blockIdx.x; index < mask.blocks(); index += gridDim.x) {
    const auto block = mask.block_at(index);
    const int step = threadIdx.x;
    Findings findings;
    // From the upper right corner, so that it crosses the edge of a causal mask.
    mask.look<Bits>(block, step % block.queries, block.keys - 1 - step % block.keys, findings);
    findings = of_all_threads(findings);
    if (!mask.is_settled(findings)) {
      for (int key = step % kWarpSize; key < block.keys; key += kWarpSize) {
#pragma unroll 16
        for (int query = step / kWarpSize; query < block.queries; query += kWarps) {
          mask.look<Bits>(block, query, key, findings);
        }
      }
      findings = of_all_threads(findings);
    }
    if (step == 0) mask.states[index] = mask.state_of(block, findings);
  }
}

}  // namespace keel::attention::cuda
