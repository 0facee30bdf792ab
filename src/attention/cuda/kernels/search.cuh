// Finds the tiles of a sweep that are not empty, without a list of them in memory.
//
// A warp runs range analysis on 32 tiles at a time. When it finds none in a long sequence, each
// lane asks about a run of 32 tiles, and then of 1024, so empty stretches cost almost nothing. The
// analysis is monotone: a tile in an empty run is empty by its own test too. Searches along rows
// and along columns therefore find the very same tiles, which the backward pass relies on.
#pragma once

#include "attention/cuda/kernels/coarse_bounds.cuh"
#include "attention/cuda/kernels/sweep.cuh"
#include "attention/cuda/kernels/validity.cuh"

namespace keel::attention::cuda {

struct Tile {
  enum Flag : u32 {
    kExists = 1,
    kMasked = 2,   // The program may drop some pairs.
    kClipped = 4,  // Some pairs lie outside the sequence or its band.
    kInFullBlock = 8,
  };

  Position corner;
  u32 flags;

  KEEL_DEVICE bool is(u32 flag) const { return (flags & flag) != 0; }
};

// One warp's, whose lanes all get the same tiles.
template <class Sweep>
class TileSearch {
  using Program = typename Sweep::Program;
  static constexpr TileShape kShape = Sweep::kShape;

 public:
  KEEL_DEVICE TileSearch(const ProgramArguments& program, const Sweep& sweep)
      : program_(program), sweep_(sweep) {}

  // After the last, a tile that does not exist.
  KEEL_DEVICE Tile next() {
#pragma unroll 1
    for (bool found_none = false; waiting_ == 0; found_none = true) {
      first_ += kWarpSize;
      if (found_none && program_.has_coarse_bounds) skip_empty_runs();
      if (first_ >= sweep_.count) return {};
      analyse();
    }
    return take();
  }

  // The same, but it gives up at an empty stretch, and so needs fewer registers.
  KEEL_DEVICE Tile next_nearby() {
    if (waiting_ == 0) {
      first_ += kWarpSize;
      analyse();
      if (waiting_ == 0) return {};
    }
    return take();
  }

 private:
  KEEL_DEVICE void analyse() {
    const int own = first_ + lane_index();
    flags_ = own < sweep_.count ? classify(sweep_.corner(own)) : 0;
    waiting_ = __ballot_sync(kAllLanes, flags_ != 0);
  }

  KEEL_DEVICE Tile take() {
    const int lane = __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    // Unlike a shuffle, this shows the compiler that the whole warp gets the same.
    const u32 flags = __reduce_or_sync(kAllLanes, lane == lane_index() ? flags_ : 0);
    return {sweep_.corner(first_ + lane), flags | Tile::kExists};
  }

  // The same position, from which the compiler can hoist nothing out of a rare path.
  KEEL_DEVICE static Position here(const Position& position) {
    return {warp_uniform(position.batch), warp_uniform(position.head), warp_uniform(position.query),
            warp_uniform(position.key)};
  }

  KEEL_DEVICE void skip_empty_runs() {
    constexpr int kShortRun = kWarpSize;
    constexpr int kLongRun = kWarpSize * kShortRun;
#pragma unroll 1
    for (int run = kShortRun; first_ < sweep_.count;) {
      u32 live = 0;
#pragma unroll 1
      for (int head = 0; head < (differs_by_head() ? sweep_.heads_in_run() : 1); ++head) {
        const int own = first_ + lane_index_here() * run;
        Sweep sweep = sweep_;
        sweep.origin = here(sweep.origin);
        const int last = min(own + run, sweep.count) - 1;
        live |= __ballot_sync(kAllLanes, own <= last && may_keep(sweep.run(own, last), head));
      }
      first_ += run * (live == 0 ? kWarpSize : __ffs(live) - 1);
      if (live != 0 && run == kShortRun) return;
      run = live == 0 ? kLongRun : kShortRun;
    }
  }

  // Cuts the ranges at the sequence's lengths, and says whether anything is left.
  KEEL_DEVICE bool trim(Range<int>& queries, Range<int>& keys) const {
    queries.upper = min(queries.upper, sweep_.sequence.queries - 1);
    keys.upper = min(keys.upper, sweep_.sequence.keys - 1);
    constexpr bool kMayStartOutside = Program::kPacked || Program::kPeriod > 1;
    return !kMayStartOutside || (queries.lower <= queries.upper && keys.lower <= keys.upper);
  }

  KEEL_DEVICE Coverage in_band(Range<int> queries, Range<int> keys) const {
    return band_coverage<Program::kPacked>(sweep_.sequence, program_.sequences.band, queries, keys);
  }

  KEEL_DEVICE bool differs_by_head() const {
    return Program::kMasksByHead ||
           (Program::kBlocks != Blocks::kNone && program_.blocks.strides[1] != 0);
  }

  KEEL_DEVICE bool may_keep(Run run, int head) const {
    auto& [batch, first_head, queries, keys] = run;
    if (first_head == Run::kSeveralHeads) return true;
    if (!trim(queries, keys) || !in_band(queries, keys).any_kept) return false;
    return Program::may_keep(
        coarse_region_of<Program>(program_, batch, first_head + head, queries, keys));
  }

  KEEL_DEVICE u32 classify(const Position& tile) const {
    static_assert(kShape.heads == 1 ||
                  (!Program::kMasksByHead && Program::kBlocks == Blocks::kNone));
    Range<int> queries{tile.query, tile.query + kShape.queries.reach() - 1};
    Range<int> keys{tile.key, tile.key + kShape.keys.reach() - 1};
    const bool overhangs = keys.upper >= sweep_.sequence.keys ||
                           (Sweep::kSumsQueries && queries.upper >= sweep_.sequence.queries);
    if (!trim(queries, keys)) return 0;
    const Coverage band = in_band(queries, keys);
    if (!band.any_kept) return 0;
    const Region region = region_of<Program>(program_, tile.batch, tile.head, queries, keys);
    const Coverage mask = Program::cover(region);
    // A periodic tile has tests of its own, which need not agree with those of a run.
    if (!mask.any_kept || (Program::kPeriod > 1 && !Program::may_keep(region))) return 0;
    return Tile::kExists | (mask.all_kept ? 0 : Tile::kMasked) |
           (overhangs || !band.all_kept ? Tile::kClipped : 0) |
           (region.block_state.lower == kFullBlock ? Tile::kInFullBlock : 0);
  }

  const ProgramArguments& program_;
  const Sweep& sweep_;
  int first_ = -kWarpSize;
  u32 waiting_ = 0;  // A bit for each of the 32 tiles from `first_` on.
  u32 flags_ = 0;    // Of this lane's among them.
};

}  // namespace keel::attention::cuda
