// A fixed order for the additions to dQ, which makes the backward pass repeat bit for bit.
//
// Tiles of keys add to a tile of queries in the order of their keys. The kernel before has noted
// which of them visit it, so the scout can tell each its turn. A counter for each consumer warp's
// share of the sums says whose turn it is. Earlier keys are claimed first, so the block that is
// waited for is running.
#pragma once

#include "attention/sm90/kernels/query_tiles.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm90 {

KEEL_DEVICE u32 turn_of(const QueryTiles& tiles, u32 query_tile, u32 key_tile) {
  const u32* visits = tiles.visits + i64{query_tile} * tiles.visit_words;
  u32 turn = __popc(visits[key_tile / 32] % (1U << key_tile % 32));
#pragma unroll 1
  for (u32 word = 0; word < key_tile / 32; ++word) turn += __popc(visits[word]);
  return turn;
}

// One warp's side of it. Additions take long to land, so a turn ends only when the next begins.
class Turns {
 public:
  KEEL_DEVICE void begin(const QueryTiles& tiles, u32 query_tile, int warp, u32 turn) {
    u32* const counter = tiles.turns + i64{query_tile} * kTurnCounters + warp;
    if (counter == counter_) return;
    end();
    counter_ = counter;
    while (read_counter(counter_) != turn) {
    }
    fence_global_proxy();
  }

  KEEL_DEVICE void end() {
    if (counter_ == nullptr) return;
    await_landing();
    fence_global_proxy();
    __syncwarp();
    if (elect_one()) advance_counter(counter_);
    counter_ = nullptr;
  }

 private:
  u32* counter_ = nullptr;
};

}  // namespace keel::attention::sm90
