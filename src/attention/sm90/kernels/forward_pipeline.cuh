// How the forward pass's operands reach shared memory. A work item is 64 to 192 rows of queries, of
// one head or of several in a group, swept across the keys.
//
// Two producer warps fill these buffers, and each consumer warp releases them:
//   queries  one buffer, for the whole item
//   keys     a ring, used once for each WorkTile; its barrier also announces the tile's notes
//   values   a ring, used once for each tile that exists
#pragma once

#include "attention/sm90/kernels/roles.cuh"
#include "attention/sm90/kernels/transfers.cuh"

namespace keel::attention::sm90 {

// The tiles of keys and of values, and a producer's way to one.
template <class Operands, ForwardTiling kTiling, class Program>
struct SourceOfRows {
  using Keys = SharedTile<kTiling.keys, Operands::kQkWidth>;
  using Values = SharedTile<kTiling.keys, Operands::kValueWidth>;

  KEEL_DEVICE static auto find(const auto&... where) {
    return find_tile<Operands, Program, kTiling>(where...);
  }
};

template <class Operands, ForwardTiling kTiling, class Program,
          class Source = SourceOfRows<Operands, kTiling, Program>>
struct ForwardPipeline {
  using Sweep = AcrossKeys<Program, kTiling.shape(Program::kPeriod)>;
  using Work = WorkTile<Program::kPacked>;

  static constexpr int kProducers = 2;
  static constexpr int kConsumerWarps = kTiling.groups * kWarpsPerGroup;
  static constexpr int kQueries = kTiling.rows() / kTiling.heads;
  // Notes are read after their keys have been released, so their ring is longer.
  static constexpr int kNotes = 2 * kTiling.stages;

  struct Shared {
    SharedTile<kTiling.rows(), Operands::kQkWidth> queries;
    typename Source::Keys keys[kTiling.stages];
    typename Source::Values values[kTiling.stages];
    Epilogue<kTiling.store_columns> epilogues[kConsumerWarps];
    TileNotes<Program> notes[kNotes];
    TileQueue<Work> queue;
    Pipeline<1> query_pipe;
    Pipeline<kTiling.stages> key_pipe;
    Pipeline<kTiling.stages> value_pipe;

    KEEL_DEVICE void init() {
      query_pipe.init(kConsumerWarps);
      key_pipe.init(kConsumerWarps);
      value_pipe.init(kConsumerWarps);
    }
  };

  KEEL_DEVICE static u32 predecessor_of(const ProgramArguments&, const Sequence&, const Position&) {
    return 0;
  }

  KEEL_DEVICE static void produce(const ForwardArguments& arguments, Shared& shared, int producer) {
    if (producer == 0) {
      produce_queries_and_keys(arguments, shared);
    } else {
      produce_values(arguments, shared);
    }
  }

 private:
  KEEL_DEVICE static void produce_queries_and_keys(const ForwardArguments& arguments,
                                                   Shared& shared) {
    u32 query_use = 0;
    bool starts_item = true;
    for (u32 use = 0;; ++use) {
      const Work tile = shared.queue.take(use);
      if (!tile.is(Tile::kExists)) {
        Barrier& full = shared.key_pipe.acquire(use);
        in_one_lane([&] {
          shared.notes[use % kNotes].tile = tile;
          full.arrive();
        });
        if (tile.is(Work::kEndsWork)) return;
        continue;
      }
      const auto queries = index_in_map<Program::kPacked>(tile.queries(arguments.call));
      if (starts_item)
        in_one_lane([&] { prefetch_tile<Operands::kQkWidth>(arguments.query, queries); });
      load_keys(arguments, shared, tile, use);
      if (starts_item) {
        Barrier& full = shared.query_pipe.acquire(query_use++);
        in_one_lane([&] {
          full.arrive_expecting(sizeof(shared.queries));
          load_tile<Program::kPeriod>(shared.queries, arguments.query, queries, full);
        });
      }
      starts_item = tile.is(Work::kEndsItem);
    }
  }

  KEEL_DEVICE static void load_keys(const ForwardArguments& arguments, Shared& shared,
                                    const Work& tile, u32 use) {
    const auto keys = Source::find(arguments.call, tile, arguments.key,
                                   arguments.call.program.sequences.key_scales);
    Barrier& full = shared.key_pipe.acquire(use);
    TileNotes<Program>& notes = shared.notes[use % kNotes];
    in_one_lane([&] {
      notes.tile = tile;
      if (keys.has_holes()) notes.tile.flags |= Work::kHasHoles;
      notes.template load_windows<kQueries>(arguments.call.program, tile.corner, full);
    });
    const u32 bytes = keys.start_loading(shared.keys[shared.key_pipe.stage(use)], full);
    in_one_lane([&] { full.arrive_expecting(bytes + notes.template kWindowsBytes<kQueries>); });
  }

  KEEL_DEVICE static void produce_values(const ForwardArguments& arguments, Shared& shared) {
    for (u32 use = 0, value_use = 0;; ++use) {
      const Work tile = shared.queue.take(use);
      if (tile.is(Work::kEndsWork)) return;
      if (!tile.is(Tile::kExists)) continue;
      prefetch_rows<Program, Sweep::kShape>(arguments.call.program, tile);
      const auto values = Source::find(arguments.call, tile, arguments.value,
                                       arguments.call.program.sequences.value_scales);
      auto& to = shared.values[shared.value_pipe.stage(value_use)];
      Barrier& full = shared.value_pipe.acquire(value_use++);
      const u32 bytes = values.start_loading(to, full);
      in_one_lane([&] { full.arrive_expecting(bytes); });
    }
  }
};

}  // namespace keel::attention::sm90
