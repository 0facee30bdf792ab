// The kernel that runs after the backward one, which no program changes.
#pragma once

#include "attention/sm90/kernels/query_tiles.cuh"

namespace keel::attention::sm90 {

// After the backward kernel: scales and rounds a tile of dQ, and puts it in order.
template <class Element, int kHeadDim>
KEEL_DEVICE void finish_backward(const FinishArguments& arguments) {
  __shared__ Outbox<kHeadDim> outboxes[kWarpsPerGroup];
  const int warp = warp_index();
  const Visitors visitors = arguments.query_tiles.statistics[blockIdx.x].visitors;
  if (visitors == Visitors::kOne) return;
  const auto& sums = sums_of<kHeadDim>(arguments.query_tiles, blockIdx.x);

  Accumulator<kHeadDim> d_query;
  constexpr int kHalf = d_query.kSize / 2;
#pragma unroll
  for (int i = 0; i < d_query.kSize; i += 4) {
    const float4 chunk = visitors == Visitors::kNone
                             ? float4{}
                             : sums.chunks[i / kHalf][warp][i % kHalf / 4][lane_index()];
    d_query[i] = chunk.x;
    d_query[i + 1] = chunk.y;
    d_query[i + 2] = chunk.z;
    d_query[i + 3] = chunk.w;
  }
  d_query.scale_rows(arguments.gradient_scale, arguments.gradient_scale);

  RowIndex rows = query_tile_of_block(arguments.heads, arguments.queries, arguments.period);
  rows.row += warp * kWarpRows * arguments.period;
  outboxes[warp].template store<Element>(d_query, arguments.d_query, rows);
  outboxes[warp].wait_until_sent();
}

}  // namespace keel::attention::sm90
