// Where a tile of queries lies in the QueryScratch.
#pragma once

#include "attention/cuda/kernels/sequences.cuh"
#include "attention/sm90/arguments.h"
#include "device/tile.cuh"

namespace keel::attention::sm90 {

// dQ is summed in the order in which a warp holds it, so every access is contiguous across a warp.
template <bool kPacked, int kPeriod, int kWidth>
class ScratchOfTile {
 public:
  KEEL_DEVICE ScratchOfTile(const QueryScratch& scratch, const ProgramArguments& program,
                            const Sequence& sequence, int head, int query)
      : scratch_(scratch) {
    const u32 slice = slice_of<kPacked>(program, sequence, head);
    const u32 tile = Tiles{kBackwardTileQueries, kPeriod}.number_of(query);
    tile_ = slice * scratch.tiles + tile;
    first_strip_ = slice * scratch.strips + tile * kWarpsPerGroup;
    if constexpr (kPacked) {
      // Each sequence starts a new tile. Adding its number leaves room for that without a scan.
      tile_ += u32(sequence.first_query) / kBackwardTileQueries + sequence.number;
      first_strip_ += first_packed_strip(sequence.number, sequence.first_query, sequence.first_key);
    }
  }

  KEEL_DEVICE TileStatistics& statistics() const { return scratch_.statistics[tile_]; }

  // Only a strip with queries and with several visitors has any.
  KEEL_DEVICE Chunks<kWidth>& sums(int strip) const {
    return reinterpret_cast<Chunks<kWidth>*>(scratch_.sums)[first_strip_ + strip];
  }

 private:
  const QueryScratch& scratch_;
  u32 tile_;
  u32 first_strip_;
};

}  // namespace keel::attention::sm90
