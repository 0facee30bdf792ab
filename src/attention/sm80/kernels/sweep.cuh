// A block's sweep over its tiles, which all the kernels share.
//
// Every warp runs range analysis for itself, on 32 tiles at a time, and all get the same answers.
// With two stages, the block copies the next tile that is not empty into one while it works on the
// other, and meets at one barrier for each tile.
#pragma once

#include "attention/cuda/kernels/program.cuh"
#include "attention/cuda/kernels/schedule.cuh"
#include "attention/sm80/kernels/rows.cuh"
#include "device/memory.cuh"

namespace keel::attention::sm80 {

struct Tile {
  Position corner;
  bool exists;
  bool masked;  // The program may drop some pairs.
  bool in_full_block;
  bool ragged;  // It overhangs a length.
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
    const Position corner = route_.corner(first_ + lane);
    return {corner, true, (masked_ >> lane & 1) != 0, (in_full_block_ >> lane & 1) != 0,
            corner.query + Route::kQueries > program_.queries ||
                corner.key + Route::kKeys > program_.keys};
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

// Waits for all the copies that the block has started.
KEEL_DEVICE void await_block_copies() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// `load(stage, tile)` starts a tile's copies, and `use(stage, tile)` works on it. Copies started
// before the sweep arrive with the first tile. After it, all of shared memory is free.
template <class Route, class Stage, int kStages, class Load, class Use>
KEEL_DEVICE void sweep(const ProgramArguments& program, const Route& route,
                       Stage (&stages)[kStages], Load load, Use use) {
  Scout<Route> scout(program, route);
  Tile current{};
#pragma unroll 1
  for (int stage = 0;; stage ^= kStages - 1) {
    const Tile next = scout.next();
    await_block_copies();  // The current tile is whole, and everyone has left the one before.
    if (kStages == 2 && next.exists) load(stages[stage], next);
    if (current.exists) use(stages[stage ^ (kStages - 1)], current);
    if (!next.exists) break;
    if constexpr (kStages == 1) {
      __syncthreads();
      load(stages[0], next);
    }
    current = next;
  }
  __syncthreads();
}

// The tiles of a block that holds queries. Late queries go first, since a causal mask gives them
// the most keys. Late keys go first too: position biases peak there, so the softmax settles early.
template <class RenderedProgram, Tiling kTiling>
struct AcrossKeys {
  using Program = RenderedProgram;
  static constexpr int kQueries = kTiling.held;
  static constexpr int kKeys = kTiling.streamed;

  Row queries;
  int key_head;
  int count;

  KEEL_DEVICE explicit AcrossKeys(const Operands& operands) {
    const ProgramArguments& program = operands.program;
    const Item item = locate(operands.schedule, blockIdx.x);
    const u32 slice = item.slice;
    queries = {int(slice / program.heads), int(slice % program.heads),
               (operands.schedule.tiles - 1 - item.rank) * kQueries};
    key_head = u32(queries.head) / operands.heads_per_key_head;
    count = ceil_div<u32>(program.keys, kKeys);
  }

  KEEL_DEVICE Position corner(int i) const {
    return {queries.batch, queries.head, queries.index, (count - 1 - i) * kKeys};
  }

  KEEL_DEVICE Row keys_of(const Tile& tile) const {
    return {queries.batch, key_head, tile.corner.key};
  }
};

// The tiles of a block that holds keys, in all the heads that share them.
template <class RenderedProgram, Tiling kTiling>
struct AcrossQueries {
  using Program = RenderedProgram;
  static constexpr int kQueries = kTiling.streamed;
  static constexpr int kKeys = kTiling.held;

  Row keys;
  int first_head;
  u32 per_head;
  int count;

  KEEL_DEVICE explicit AcrossQueries(const Operands& operands) {
    const Item item = locate(operands.schedule, blockIdx.x);
    const u32 slice = item.slice;
    keys = {int(slice / operands.key_heads), int(slice % operands.key_heads), item.rank * kKeys};
    first_head = keys.head * operands.heads_per_key_head;
    per_head = ceil_div<u32>(operands.program.queries, kQueries);
    count = per_head * operands.heads_per_key_head;
  }

  KEEL_DEVICE Position corner(u32 i) const {
    return {keys.batch, first_head + int(i / per_head), int(i % per_head) * kQueries, keys.index};
  }
};

KEEL_DEVICE Row queries_of(const Tile& tile) {
  return {tile.corner.batch, tile.corner.head, tile.corner.query};
}

// A stage of a sweep across the keys.
template <class Rows>
struct KeysAndValues {
  Rows keys, values;

  KEEL_DEVICE void start_loading(const Operands& operands, Row first) {
    keys.start_loading(operands.key, first);
    values.start_loading(operands.value, first);
  }
};

// A stage of a sweep across the queries.
template <template <int, Tiling> class Rows, Tiling kTiling>
struct QueriesAndGradients {
  Rows<kTiling.streamed, kTiling> queries, d_outputs;
  Statistics statistics[kTiling.streamed];

  KEEL_DEVICE void start_loading(const BackwardArguments& arguments, Row first) {
    const ProgramArguments& program = arguments.operands.program;
    queries.start_loading(arguments.operands.query, first);
    d_outputs.start_loading(arguments.d_output, first);
    if (const int row = threadIdx.x; row < kTiling.streamed) {
      start_copy<sizeof(Statistics)>(first.index + row < program.queries,
                                     shared_address(&statistics[row]),
                                     arguments.statistics + index_of(program, first) + row);
    }
  }
};

}  // namespace keel::attention::sm80
