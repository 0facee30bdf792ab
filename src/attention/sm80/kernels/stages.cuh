// A block's sweep over its tiles, which all the kernels share.
//
// Every warp searches for tiles by itself, and all find the same ones. With two stages, the block
// copies the next tile into one while it works on the other, and meets at one barrier for each
// tile.
#pragma once

#include "attention/cuda/kernels/dequantize.cuh"
#include "attention/cuda/kernels/search.cuh"
#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm80/arguments.h"
#include "device/memory.cuh"

namespace keel::attention::sm80 {

template <class Program, Tiling kTiling>
using KeySweep = AcrossKeys<Program, kTiling.shape(false)>;

template <class Program, Tiling kTiling>
using QuerySweep = AcrossQueries<Program, kTiling.shape(true)>;

// A warp's strip of the held rows, and its part of their columns.
template <int kWidth, Tiling kTiling>
struct Share {
  static constexpr int kColumns = kWidth / kTiling.warps_for_strip();

  int first_row = u32(warp_index()) / kTiling.warps_for_strip() * kStripRows;
  int first_column = u32(warp_index()) % kTiling.warps_for_strip() * kColumns;
};

// Waits for all the copies that the block has started.
KEEL_DEVICE void await_block_copies() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// `load(stage, tile)` starts a tile's copies, and `use(stage, tile)` works on it. Copies started
// before the sweep arrive with the first tile. After it, all of shared memory is free.
template <class Sweep, class Stage, int kStages, class Load, class Use>
KEEL_DEVICE void visit_tiles(const ProgramArguments& program, const Sweep& sweep,
                             Stage (&stages)[kStages], Load load, Use use) {
  TileSearch search(program, sweep);
  Tile current{};
#pragma unroll 1
  for (int stage = 0;; stage ^= kStages - 1) {
    const Tile next = search.next();
    await_block_copies();  // The current tile is whole, and everyone has left the one before.
    if (kStages == 2 && next.is(Tile::kExists)) load(stages[stage], next);
    if (current.is(Tile::kExists)) use(stages[stage ^ (kStages - 1)], current);
    if (!next.is(Tile::kExists)) break;
    if constexpr (kStages == 1) {
      __syncthreads();
      load(stages[0], next);
    }
    current = next;
  }
  __syncthreads();
}

// The start of a row in global memory. One that does not exist must not be touched.
template <class Element>
struct RowStart {
  Element* start;
  bool exists;
};

template <class Element>
KEEL_DEVICE RowStart<Element> find_row(const StridedTensor& tensor, const Rows& rows, int row) {
  return {start_of<Element>(tensor, rows.moved(row)), row < rows.count};
}

// Consecutive keys of a sequence, wherever their pages lie.
template <class Program>
struct PagedRows {
  const ProgramArguments& program;
  const Sequence& sequence;
  int head;
  int first;
};

template <class Element, class Program>
KEEL_DEVICE RowStart<Element> find_row(const StridedTensor& tensor, const PagedRows<Program>& rows,
                                       int row) {
  const int last = rows.sequence.keys - 1;
  const Place place = place_of<Program>(rows.program, rows.sequence, min(rows.first + row, last));
  return {row_of<Element>(tensor, place.page.low, rows.head, place.slot),
          rows.first + row <= last && place.is_in(rows.program.sequences.page_table)};
}

template <class Sweep>
KEEL_DEVICE Rows queries_at(const Sweep& sweep, const Position& corner) {
  return query_rows<Sweep::Program::kPacked>(sweep.sequence, corner.head, corner.query);
}

template <class Sweep>
KEEL_DEVICE auto keys_at(const CallArguments& call, const Sweep& sweep, const Position& corner) {
  using Program = typename Sweep::Program;
  const int key_head = u32(sweep.origin.head) / call.group;
  if constexpr (Program::kPaged) {
    return PagedRows<Program>{call.program, sweep.sequence, key_head, corner.key};
  } else {
    return key_rows<Program::kPacked>(sweep.sequence, key_head, corner.key);
  }
}

// Keys or values for a forward pass. Float8 cannot be copied as it is, so it arrives at once.
template <class Operands, class Sweep>
KEEL_DEVICE void start_loading_cache(auto& tile, const Matrices& from, const Scales& scales,
                                     const CallArguments& call, const Sweep& sweep,
                                     const Position& corner) {
  const auto rows = keys_at(call, sweep, corner);
  if constexpr (Operands::kIsQuantized) {
    tile.template load_float8<Operands>(from, rows,
                                        scale_at(scales, sweep.sequence.number, rows.head));
  } else {
    tile.start_loading(from, rows);
  }
}

// Calls `store(row, column, codes)` in one thread of the block for each run of codes in a tile.
template <class Codes, int kRows, int kWidth, int kThreads>
KEEL_DEVICE void for_each_run_of_codes(const Matrices& from, const auto& rows, auto store) {
  constexpr int kRuns = kWidth / sizeof(Codes);
#pragma unroll 2
  for (int i = threadIdx.x; i < kRows * kRuns; i += kThreads) {
    const int column = i % kRuns * sizeof(Codes);
    const auto [start, exists] = find_row<const u8>(from.tensor, rows, i / kRuns);
    const bool is_read = exists & (column < from.columns);
    store(i / kRuns, column, is_read ? *reinterpret_cast<const Codes*>(start + column) : Codes{});
  }
}

// Zeros for a query that does not exist.
KEEL_DEVICE Statistics statistics_of(const BackwardArguments& arguments, const Rows& query) {
  return query.count > 0 ? arguments.statistics[index_of(arguments.call.program, query)]
                         : Statistics{};
}

// A stage of a sweep across the keys. `SharedRows` is that of the elements' size.
template <template <int, int, Tiling> class SharedRows, int kRows, class Operands, Tiling kTiling>
struct KeysAndValues {
  SharedRows<kRows, Operands::kQkWidth, kTiling> keys;
  SharedRows<kRows, Operands::kValueWidth, kTiling> values;

  KEEL_DEVICE void start_loading(const InputMatrices& inputs, const auto& rows) {
    keys.start_loading(inputs.key, rows);
    values.start_loading(inputs.value, rows);
  }
};

// A stage of a sweep across the queries.
template <template <int, int, Tiling> class SharedRows, class Operands, Tiling kTiling>
struct QueriesAndGradients {
  SharedRows<kTiling.streamed, Operands::kQkWidth, kTiling> queries;
  SharedRows<kTiling.streamed, Operands::kValueWidth, kTiling> d_outputs;
  Statistics statistics[kTiling.streamed];

  KEEL_DEVICE void start_loading(const BackwardArguments& arguments, const Rows& rows) {
    queries.start_loading(arguments.inputs.query, rows);
    d_outputs.start_loading(arguments.saved.d_output, rows);
    if (const int row = threadIdx.x; row < kTiling.streamed) {
      start_copy<sizeof(Statistics)>(
          row < rows.count, shared_address(&statistics[row]),
          arguments.statistics + index_of(arguments.call.program, rows) + row);
    }
  }
};

}  // namespace keel::attention::sm80
