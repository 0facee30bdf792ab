// The order in which a grid takes its work items.
#pragma once

#include "attention/cuda/kernels/sequences.cuh"

namespace keel::attention::cuda {

struct Item {
  Sequence sequence;
  int slice;  // Within the sequence.
  int rank;   // Within a round, items of rank 0 start first.
  int tiles;  // In the slice. Zero for an item past the end of a list, as are all after it.
};

// The slice and the rank of an item.
KEEL_DEVICE GridPlace place_in_rounds(u32 item, u32 slices, u32 tiles, u32 slices_per_round,
                                      u32 last_round_items) {
  const u32 last = min(ceil_div(last_round_items, tiles), slices);
  const u32 early = slices - last;
  const bool is_last = item >= early * tiles;
  const auto [slice, rank] =
      place_in_bands(is_last ? item - early * tiles : item, is_last ? last : early, tiles,
                     is_last ? max(last, 1U) : slices_per_round);
  return {slice + int(is_last ? early : 0), rank};
}

// `slices` are those of one sequence.
template <bool kPacked, Tiles kHeld, bool kHoldsKeys>
KEEL_DEVICE Item locate(const CallArguments& call, u32 item, u32 slices) {
  const Schedule& schedule = call.schedule;
  if constexpr (kPacked) {
    const WorkEntry entry = schedule.entries[item / slices];
    if (entry.slices_per_round == 0) return {};
    const int tiles = kHeld.count(kHoldsKeys ? entry.sequence.key_slots : entry.sequence.queries);
    const auto [slice, rank] = place_in_rounds(item - entry.first_entry * slices, slices, tiles,
                                               entry.slices_per_round, schedule.last_round_items);
    return {entry.sequence, slice, rank, tiles};
  } else {
    const auto [slice, rank] =
        place_in_rounds(item, schedule.slices, schedule.tiles, schedule.slices_per_round,
                        schedule.last_round_items);
    return {dense_sequence(call.program, slice / slices), int(slice % slices), rank,
            schedule.tiles};
  }
}

// Calls `visit(item)` for the item of this block's number, and for its share of those past the
// grid.
template <bool kPacked>
KEEL_DEVICE void for_each_own_item(const Schedule& schedule, auto visit) {
#pragma unroll 1
  for (u32 item = blockIdx.x;;) {
    visit(item);
    item += gridDim.x;
    if (!kPacked || item >= schedule.slices * schedule.tiles) return;
    if (schedule.entries[item / schedule.slices].slices_per_round == 0) return;
    __syncthreads();  // The next item takes over the shared memory.
  }
}

// Late queries go first, since a causal mask gives them the most keys.
template <bool kPacked, Tiles kQueries>
struct QueryItem : Item {
  KEEL_DEVICE QueryItem(const CallArguments& call, u32 item, u32 slices)
      : Item(locate<kPacked, kQueries, false>(call, item, slices)) {}

  KEEL_DEVICE int query() const { return kQueries.first_of(tiles - 1 - rank); }
};

}  // namespace keel::attention::cuda
