// What a block of a decoding kernel works on: a tile of rows, and one split of its sequence's keys.
#pragma once

#include "attention/cuda/kernels/decode_merge.cuh"
#include "attention/cuda/kernels/decode_sequence.cuh"

namespace keel::attention::cuda {

inline constexpr int kNoKey = -1;  // Below every band.

// A tile has `kTile` rows and as many keys. Those of a sequence are dealt in turn to the `kHands`
// hands of every split, so that any length, and any window of it, spreads evenly.
template <class Program, int kTile, int kHands>
class DecodeTask {
 public:
  int key_head;
  int split;
  int rows;
  DecodeSequence sequence;

  KEEL_DEVICE DecodeTask(const DecodeArguments& arguments, int hand) : arguments_(arguments) {
    Digits digits{blockIdx.x};
    first_row_ = digits.take(arguments.row_tiles) * kTile;
    key_head = digits.take(arguments.key_heads);
    split = digits.take(arguments.results.splits);
    sequence = sequence_of<Program>(arguments, digits.rest);
    rows = op::min(kTile, arguments.group * sequence.queries - first_row_);
    unseen_key_ = (split * kHands + hand) * kTile;
  }

  // Rows past the last repeat it.
  KEEL_DEVICE DecodeRow row_at(int row) const {
    const int index = first_row_ + op::min(row, rows - 1);
    return {sequence.number, key_head * arguments_.group + index % arguments_.group,
            index / arguments_.group, sequence.first_query};
  }

  KEEL_DEVICE Interval keys_of(const DecodeRow& row) const {
    return keys_seen_by<true>(sequence, arguments_.program.sequences.band, row.query);
  }

  // The modified score of a product, or -inf if the mask drops the pair.
  KEEL_DEVICE float score_of(const DecodeRow& row, int key, float scaled_product) const {
    const LonePair pair{arguments_.program, row.batch, row.head, sequence.position(row.query), key};
    const float score = Program::score(pair, scaled_product);
    return Program::keep(pair) ? score : -kInfinity;
  }

  // The first key of the hand's next tile that range analysis cannot rule out, or kNoKey. A whole
  // warp asks, and each lane judges one tile of a round.
  KEEL_DEVICE int next_tile() {
    const int step = arguments_.results.splits * kHands * kTile;
    while (wanted_ == 0) {
      if (unseen_key_ >= sequence.keys) return kNoKey;
      wanted_ = __ballot_sync(kAllLanes, may_keep(unseen_key_ + lane_index() * step));
      unseen_key_ += kWarpSize * step;
    }
    const int lane = __ffs(wanted_) - 1;
    wanted_ &= wanted_ - 1;
    return unseen_key_ - (kWarpSize - lane) * step;
  }

 private:
  KEEL_DEVICE bool may_keep(int first_key) const {
    if (first_key >= sequence.keys) return false;
    const Range<int> queries{row_at(0).query, row_at(rows - 1).query};
    const Range<int> keys = indices_from(first_key, kTile, sequence.keys);
    const ProgramArguments& program = arguments_.program;
    if (!band_coverage<true>(sequence, program.sequences.band, queries, keys).any_kept)
      return false;
    const Range<int> positions{sequence.position(queries.lower), sequence.position(queries.upper)};
    constexpr bool kByHead = Program::kMasksByHead || Program::kBlocks != Blocks::kNone;
#pragma unroll 1
    for (int row = 0; row < (kByHead ? op::min(rows, arguments_.group) : 1); ++row) {
      const Region region =
          region_of<Program>(program, sequence.number, row_at(row).head, positions, keys);
      if (Program::cover(region).any_kept) return true;
    }
    return false;
  }

  const DecodeArguments& arguments_;
  int first_row_;
  int unseen_key_;  // The first of the hand's tiles that range analysis has yet to judge.
  u32 wanted_ = 0;  // The tiles of the last round that are still to be fetched.
};

}  // namespace keel::attention::cuda
