// A block's sweep over its tiles, which all three kernels share.
//
// Every warp runs range analysis for itself, on 32 tiles at a time, and all get the same answers.
// The block copies the next tile that is not empty into one stage while it works on the other, and
// meets at one barrier for each tile.
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "attention/sm80/kernels/rows.cuh"

namespace keel::attention::sm80 {

struct Tile {
  Position corner;
  bool exists;
  bool masked;  // The program may drop some pairs.
  bool in_full_block;
};

// `Route` lists a block's tiles: it has Program, kQueries, kKeys, count and corner(i).
template <class Route>
class Scout {
  using Program = typename Route::Program;

 public:
  KEEL_DEVICE Scout(const ProgramArguments& program, const Route& route)
      : program_(program), route_(route) {}

  KEEL_DEVICE Tile next() {
    while (waiting_ == 0) {
      if (first_ + kWarpSize >= route_.count) return {};
      first_ += kWarpSize;
      analyse();
    }
    const int lane = __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    return {route_.corner(first_ + lane), true, (masked_ >> lane & 1) != 0,
            (in_full_block_ >> lane & 1) != 0};
  }

 private:
  KEEL_DEVICE void analyse() {
    const int index = first_ + lane_index();
    const Region region = region_of<Program>(
        program_, route_.corner(op::min(index, route_.count - 1)), Route::kQueries, Route::kKeys);
    const Coverage coverage = Program::cover(region);
    waiting_ = __ballot_sync(kAllLanes, index < route_.count && coverage.any_kept &&
                                            region.block_state.upper != kEmptyBlock);
    masked_ = __ballot_sync(kAllLanes, !coverage.all_kept);
    in_full_block_ = __ballot_sync(kAllLanes, region.block_state.lower == kFullBlock);
  }

  const ProgramArguments& program_;
  const Route& route_;
  int first_ = -kWarpSize;
  // A bit for each of the 32 tiles from `first_` on.
  u32 waiting_ = 0;
  u32 masked_ = 0;
  u32 in_full_block_ = 0;
};

// `load(stage, corner)` starts a tile's copies, and `use(stage, tile)` works on it. Copies started
// before the sweep arrive with the first tile. After it, all of shared memory is free.
template <class Route, class Stage, class Load, class Use>
KEEL_DEVICE void sweep(const ProgramArguments& program, const Route& route, Stage (&stages)[2],
                       Load load, Use use) {
  Scout<Route> scout(program, route);
  Tile current{};
#pragma unroll 1
  for (int stage = 0;; stage ^= 1) {
    const Tile next = scout.next();
    await_copies<0>();
    __syncthreads();  // The current tile is whole, and everyone has left the one before.
    if (next.exists) load(stages[stage], next.corner);
    commit_copies();
    if (current.exists) use(stages[stage ^ 1], current);
    if (!next.exists) break;
    current = next;
  }
  await_copies<0>();
  __syncthreads();
}

KEEL_DEVICE int count_tiles(u32 length, u32 tile) { return (length + tile - 1) / tile; }

// The tiles of a block that holds queries. Late queries go first, since a causal mask gives them
// the most keys.
template <class RenderedProgram, int kHeld, int kStreamed>
struct AcrossKeys {
  using Program = RenderedProgram;
  static constexpr int kQueries = kHeld;
  static constexpr int kKeys = kStreamed;

  Row queries;
  int key_head;
  int count;

  KEEL_DEVICE explicit AcrossKeys(const Operands& operands) {
    const ProgramArguments& program = operands.program;
    const u32 tiles = count_tiles(program.queries, kQueries);
    const u32 slice = blockIdx.x / tiles;
    queries = {int(slice / program.heads), int(slice % program.heads),
               int(tiles - 1 - blockIdx.x % tiles) * kQueries};
    key_head = u32(queries.head) / operands.heads_per_key_head;
    count = count_tiles(program.keys, kKeys);
  }

  KEEL_DEVICE Position corner(int i) const {
    return {queries.batch, queries.head, queries.index, i * kKeys};
  }
};

// The tiles of a block that holds keys, in all the heads that share them.
template <class RenderedProgram, int kHeld, int kStreamed>
struct AcrossQueries {
  using Program = RenderedProgram;
  static constexpr int kQueries = kStreamed;
  static constexpr int kKeys = kHeld;

  Row keys;
  int first_head;
  u32 per_head;
  int count;

  KEEL_DEVICE explicit AcrossQueries(const Operands& operands) {
    const u32 tiles = count_tiles(operands.program.keys, kKeys);
    const u32 slice = blockIdx.x / tiles;
    keys = {int(slice / operands.key_heads), int(slice % operands.key_heads),
            int(blockIdx.x % tiles) * kKeys};
    first_head = keys.head * operands.heads_per_key_head;
    per_head = count_tiles(operands.program.queries, kQueries);
    count = per_head * operands.heads_per_key_head;
  }

  KEEL_DEVICE Position corner(u32 i) const {
    return {keys.batch, first_head + int(i / per_head), int(i % per_head) * kQueries, keys.index};
  }
};

// A stage of a sweep across the keys.
template <int kRows, int kWidth, int kThreads>
struct KeysAndValues {
  SharedRows<kRows, kWidth, kThreads> keys;
  SharedRows<kRows, kWidth, kThreads> values;

  KEEL_DEVICE void start_loading(const Operands& operands, Row first) {
    keys.start_loading(operands.key, first);
    values.start_loading(operands.value, first);
  }
};

// A query's place in a tensor like the LSE.
KEEL_DEVICE i64 index_of(const ProgramArguments& program, Row query) {
  return i64{query.batch * program.heads + query.head} * program.queries + query.index;
}

}  // namespace keel::attention::sm80
