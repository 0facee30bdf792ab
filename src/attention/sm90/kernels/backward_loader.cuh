// What the two backward kernels share: their work items, and how these reach shared memory. An item
// is a tile of keys of one key head, swept across the queries of all the heads that share it.
//
// The loader fills, and each consumer warp releases:
//   keys, values   one buffer, for the whole item
//   stages         a ring of Q, dO and the queries' statistics, used once for each ticket
#pragma once

#include "attention/sm90/kernels/roles.cuh"
#include "attention/sm90/kernels/turns.cuh"

namespace keel::attention::sm90 {

// `Workspace` is the consumers' own shared memory.
template <int kHeadDim, class RenderedProgram, Features kFeatures, class Workspace>
struct BackwardLoader {
  using Program = RenderedProgram;

  static constexpr int kKeys = tile_keys(kHeadDim);
  // Notes are read after their stage has been released, so their ring is longer.
  static constexpr int kNotes = 2 * kBackwardStages;

  struct Shared {
    SharedTile<kKeys, kHeadDim> keys;
    SharedTile<kKeys, kHeadDim> values;
    SharedTile<kBackwardTileQueries, kHeadDim> queries[kBackwardStages];
    SharedTile<kBackwardTileQueries, kHeadDim> d_outputs[kBackwardStages];
    Workspace workspace;
    QueryStatistics statistics[kBackwardStages];
    TileNotes<Program> notes[kNotes];
    TicketQueue queue;
    Pipeline<1> key_pipe;
    Pipeline<kBackwardStages> stage_pipe;

    KEEL_DEVICE void init() {
      key_pipe.init(kConsumerWarps);
      stage_pipe.init(kConsumerWarps);
    }
  };

  // Early keys go first, since a causal mask gives them the most queries.
  struct Sweep {
    static constexpr int kTileQueries = kBackwardTileQueries;
    static constexpr int kTileKeys = kKeys;

    const BackwardArguments& arguments;
    Position origin;

    KEEL_DEVICE Sweep(const BackwardArguments& arguments, Item item) : arguments(arguments) {
      const u32 first_head = item.slice * arguments.heads_per_key_head;
      const u32 heads = arguments.program.heads;
      origin = {int(first_head / heads), int(first_head % heads), 0, item.rank * kKeys};
    }

    KEEL_DEVICE int count() const {
      return arguments.heads_per_key_head * count_query_tiles(arguments.program.queries);
    }

    // Items that take turns start at the last queries, where a causal mask has work for them all.
    KEEL_DEVICE Position tile(u32 i) const {
      const u32 tiles = count_query_tiles(arguments.program.queries);
      if constexpr (kFeatures.takes_turns) {
        const u32 heads = arguments.heads_per_key_head;
        return {origin.batch, origin.head + int(i % heads),
                int(tiles - 1 - i / heads) * kTileQueries, origin.key};
      }
      return {origin.batch, origin.head + int(i / tiles), int(i % tiles) * kTileQueries,
              origin.key};
    }

    KEEL_DEVICE u32 turn(const Position& tile) const {
      if constexpr (!kFeatures.takes_turns) return 0;
      return turn_of(arguments.query_tiles, query_tile_index(arguments.program, tile),
                     u32(tile.key) / kKeys);
    }
  };

  KEEL_DEVICE static RowIndex key_rows(const BackwardArguments& arguments, const Position& tile) {
    return {tile.batch, int(u32(tile.head) / arguments.heads_per_key_head), tile.key};
  }

  // The tile's place among the statistics and the sums for dQ.
  KEEL_DEVICE static u32 query_tile_index(const ProgramArguments& program, const Position& tile) {
    return (tile.batch * program.heads + tile.head) * count_query_tiles(program.queries) +
           u32(tile.query) / kBackwardTileQueries;
  }

  KEEL_DEVICE static void load(const BackwardArguments& arguments, Shared& shared) {
    u32 key_use = 0;
    bool starts_item = true;
    for (u32 use = 0;; ++use) {
      const Ticket ticket = shared.queue.take(use);
      const Position& tile = ticket.tile;
      if (starts_item && ticket.flags & Ticket::kHasTile) {
        prefetch_tile<kHeadDim>(arguments.key, key_rows(arguments, tile));
        prefetch_tile<kHeadDim>(arguments.value, key_rows(arguments, tile));
      }

      Barrier& full = shared.stage_pipe.acquire(use);
      TileNotes<Program>& notes = shared.notes[use % kNotes];
      notes.ticket = ticket;
      if (!(ticket.flags & Ticket::kHasTile)) {
        full.arrive();
        if (ticket.flags & Ticket::kEndsWork) return;
        continue;
      }
      const u32 stage = use % kBackwardStages;
      const RowIndex queries{tile.batch, tile.head, tile.query};
      full.arrive_expecting(2 * sizeof(shared.queries[0]) + sizeof(QueryStatistics) +
                            notes.windows.template kBytes<kBackwardTileQueries>);
      load_tile(shared.queries[stage], arguments.query, queries, full);
      load_tile(shared.d_outputs[stage], arguments.d_output, queries, full);
      load_bytes(shared.statistics[stage],
                 arguments.query_tiles.statistics + query_tile_index(arguments.program, tile),
                 full);
      notes.windows.template load<kBackwardTileQueries>(arguments.program, tile, full);

      if (starts_item) {
        Barrier& keys_full = shared.key_pipe.acquire(key_use++);
        keys_full.arrive_expecting(2 * sizeof(shared.keys));
        load_tile(shared.keys, arguments.key, key_rows(arguments, tile), keys_full);
        load_tile(shared.values, arguments.value, key_rows(arguments, tile), keys_full);
      }
      starts_item = ticket.flags & Ticket::kEndsItem;
    }
  }

  // A consumer warp's place in the stream of tickets.
  class Reader {
   public:
    KEEL_DEVICE Reader(const BackwardArguments& arguments, Shared& shared, int warp)
        : arguments_(arguments), shared_(shared), warp_(warp) {}

   protected:
    // Returns false after the last item.
    KEEL_DEVICE bool await_item() {
      await_ticket();
      return !(flags_ & Ticket::kEndsWork);
    }

    // `visit` releases its stage. Returns this warp's first row of the item's keys.
    template <class Visit>
    KEEL_DEVICE RowIndex sweep_item(Visit visit) {
      if (flags_ & Ticket::kHasTile) {
        shared_.key_pipe.wait(key_use_);
        for (;; ++use_, await_ticket()) {
          visit();
          if (flags_ & Ticket::kEndsItem) break;
        }
        shared_.key_pipe.release_as_warp(key_use_++);
        if constexpr (kFeatures.takes_turns) turns_.end();
      } else {
        release_stage();
      }
      RowIndex rows = key_rows(arguments_, notes().ticket.tile);
      rows.row += first_key();
      ++use_;
      return rows;
    }

    // This warp's share of the tile's sums for dQ, once it may add to them.
    KEEL_DEVICE auto& await_sums() {
      const u32 tile = query_tile_index(arguments_.program, notes().ticket.tile);
      if constexpr (kFeatures.takes_turns) {
        turns_.begin(arguments_.query_tiles, tile, warp_, notes().ticket.turn);
      }
      return sums_of<kHeadDim>(arguments_.query_tiles, tile).chunks[group()][warp_in_group()];
    }

    KEEL_DEVICE void release_stage() { shared_.stage_pipe.release_as_warp(use_); }

    KEEL_DEVICE float d_value_scale() const {
      return kFeatures.drops ? arguments_.dropout.rule.scale : 1;
    }

    KEEL_DEVICE const auto& notes() const { return shared_.notes[use_ % kNotes]; }
    KEEL_DEVICE const auto& statistics() const { return shared_.statistics[stage()]; }
    KEEL_DEVICE u32 stage() const { return use_ % kBackwardStages; }
    KEEL_DEVICE int group() const { return u32(warp_) / kWarpsPerGroup; }
    KEEL_DEVICE int warp_in_group() const { return u32(warp_) % kWarpsPerGroup; }
    KEEL_DEVICE int first_key() const {
      return (kKeys == kWarpgroupRows ? warp_in_group() : warp_) * kWarpRows;
    }

    const BackwardArguments& arguments_;
    Shared& shared_;
    const int warp_;
    u32 flags_ = 0;  // Of the current ticket.

   private:
    KEEL_DEVICE void await_ticket() {
      shared_.stage_pipe.wait(use_);
      flags_ = warp_uniform(notes().ticket.flags);
    }

    u32 use_ = 0;
    u32 key_use_ = 0;
    Turns turns_;
  };
};

}  // namespace keel::attention::sm90
