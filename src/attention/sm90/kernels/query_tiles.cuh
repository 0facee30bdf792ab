// The tiles of queries that the three kernels of the backward pass hand to each other.
#pragma once

#include "attention/cuda/kernels/strided.cuh"
#include "attention/sm90/arguments.h"
#include "device/tma.cuh"

namespace keel::attention::sm90 {

using namespace device;

// dQ while it is being summed, in the order in which the backward kernel's warps hold it: each
// warpgroup has half of the columns. Every access to it is then contiguous across a warp.
template <int kHeadDim>
struct QuerySums {
  typename Outbox<kHeadDim>::SumChunks chunks[2][kWarpsPerGroup];

  static_assert(sizeof(chunks) == sizeof(float) * kBackwardTileQueries * kHeadDim);
};

template <int kHeadDim>
KEEL_DEVICE QuerySums<kHeadDim>& sums_of(const QueryTiles& tiles, u32 index) {
  return static_cast<QuerySums<kHeadDim>*>(tiles.sums)[index];
}

constexpr Tiles backward_query_tiles(u32 period) { return {kBackwardTileQueries, period}; }

// The first query of the tile that this block works on.
KEEL_DEVICE RowIndex query_tile_of_block(u32 heads, int queries, u32 period) {
  const u32 tiles = backward_query_tiles(period).count(queries);
  const u32 slice = blockIdx.x / tiles;
  return {int(slice / heads), int(slice % heads),
          backward_query_tiles(period).first_of(blockIdx.x % tiles)};
}

}  // namespace keel::attention::sm90
