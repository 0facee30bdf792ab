// Where a tile of keys is split among several items, each leaves its share of dK and dV in float32.
// A small kernel then adds the shares up, always in the same order.
#pragma once

#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

// `keys` are those of a warp's strip, which takes every `kStep`-th row.
template <int kStep, int kColumns>
KEEL_DEVICE void store_share(const StridedTensor& shares, int split, const Rows& keys,
                             const Accumulator<kColumns>& sums) {
  const int lane = lane_index_here();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Rows row = keys.moved((lane / 4 + 8 * half) * kStep);
    if (row.count <= 0) continue;
    float* start = start_of<float>(shares, row) + split * shares.strides[3] + lane % 4 * 2;
#pragma unroll
    for (int i = 2 * half; i < sums.kSize; i += 4) {
      *reinterpret_cast<float2*>(start + sums.column_offset(i)) = {sums[i], sums[i + 1]};
    }
  }
}

// Even blocks take dK and odd ones dV, four columns in each thread.
template <class Element>
KEEL_DEVICE void add_shares(const SharesArguments& arguments) {
  const bool is_value = blockIdx.x % 2 == 1;
  const StridedTensor& shares = is_value ? arguments.value_shares : arguments.key_shares;
  const Matrices& to = is_value ? arguments.d_value : arguments.d_key;
  const u32 fours = to.columns / 4;
  const u32 count = arguments.batch * arguments.heads * arguments.keys * fours;
#pragma unroll 1
  for (u32 i = blockIdx.x / 2 * kSupportThreads + threadIdx.x; i < count;
       i += gridDim.x / 2 * kSupportThreads) {
    const u32 slice = i / fours / arguments.keys;
    const Rows row{int(slice / arguments.heads), int(slice % arguments.heads),
                   int(i / fours % arguments.keys), 1};
    const float* from = start_of<float>(shares, row) + i % fours * 4;
    float4 sum{};
#pragma unroll 4
    for (int split = 0; split < arguments.splits; ++split) {
      const float4 share = __ldg(reinterpret_cast<const float4*>(from + split * shares.strides[3]));
      sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
    }
    reinterpret_cast<uint2*>(start_of<u16>(to.tensor, row))[i % fours] = {
        Element::pack(sum.x, sum.y), Element::pack(sum.z, sum.w)};
  }
}

}  // namespace keel::attention::sm90
