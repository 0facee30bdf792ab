// dS^T of both consumer warpgroups, on its way to the warps that compute dQ from it. With two slots
// and a pipeline, no warpgroup has to meet another.
#pragma once

#include "attention/sm90/kernels/roles.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

using PooledScores = SharedTile<2 * kWarpgroupRows, kBackwardTileQueries>;

// The slots lie apart from the barriers, which would otherwise be padded to a tile's alignment.
class Pool {
 public:
  KEEL_DEVICE void init(int reader_warps) { pipeline_.init(reader_warps, kBackwardWarps); }

  // Each consumer warp leaves its own rows.
  KEEL_DEVICE void put(PooledScores (&slots)[2], u32 use, int warp,
                       const Fragment<kBackwardTileQueries>& d_scores) {
    Barrier& full = pipeline_.acquire(use);
    store_fragment(slots[pipeline_.stage(use)], warp * kWarpRows, d_scores);
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) full.arrive();
  }

  // d_query = dS K, once all the rows are there.
  template <class Element>
  KEEL_DEVICE void multiply(const PooledScores (&slots)[2], u32 use, auto& d_query, auto keys) {
    pipeline_.wait(use);
    start_product<Element>(d_query, columns_of(slots[pipeline_.stage(use)]), keys);
    finish<0>(d_query);
    pipeline_.release_as_warp(use);
  }

 private:
  Pipeline<2> pipeline_;
};

}  // namespace keel::attention::sm90
