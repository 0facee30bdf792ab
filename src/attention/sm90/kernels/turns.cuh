// In a deterministic pass, the tiles of keys add to a tile of dQ in the order of their keys.
//
// A counter names the last tile that has added, and the scheduler tells each tile which one comes
// before it. Earlier keys are claimed first, so the block that is waited for is running. Two spare
// warps read and write the counters, so that the warps with the sums wait only on shared memory.
#pragma once

#include "attention/sm90/kernels/roles.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm90 {

// What a counter holds after this tile has added. It starts at zero.
KEEL_DEVICE u32 mark_of(const Position& tile) { return tile.key + 1; }

// Each tile that exists has one turn. The two spare warps share a TileQueue, which keeps them less
// than a round of the barriers apart.
class Turns {
  static constexpr u32 kRing = 2 * kQueuedTiles;

 public:
  KEEL_DEVICE void init(int adding_warps) {
    for (u32 i = 0; i < kRing; ++i) {
      granted_[i].init(1);
      landed_[i].init(adding_warps);
    }
  }

  KEEL_DEVICE void grant(u32 turn, const u32* counter, u32 predecessor) {
    while (predecessor != 0 && read_counter(counter) != predecessor) {
    }
    in_one_lane([&] { granted_[turn % kRing].arrive(); });
  }

  KEEL_DEVICE void await_grant(u32 turn) { granted_[turn % kRing].wait(turn / kRing % 2); }

  KEEL_DEVICE void end_as_warp(u32 turn) {
    await_landing();
    __syncwarp();
    if (elect_one()) landed_[turn % kRing].arrive();
  }

  KEEL_DEVICE void pass_on(u32 turn, u32* counter, u32 mark) {
    landed_[turn % kRing].wait(turn / kRing % 2);
    in_one_lane([&] { write_counter(counter, mark); });
  }

 private:
  Barrier granted_[kRing];
  Barrier landed_[kRing];
};

}  // namespace keel::attention::sm90
