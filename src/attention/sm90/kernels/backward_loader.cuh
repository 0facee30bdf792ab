// What the three backward kernels share: their work items, and how these reach shared memory. An
// item is a tile of keys of one key head, swept across the queries of all the heads that share it.
//
// The loader fills, and each consumer warp releases:
//   keys, values   one buffer, for the whole item
//   stages         a ring of Q, dO and the queries' statistics, used once for each ticket
#pragma once

#include "attention/sm90/kernels/roles.cuh"
#include "attention/sm90/kernels/turns.cuh"

namespace keel::attention::sm90 {

// `Workspace` is the readers' own shared memory. It also says how many warps read, and how many
// stages there are.
template <int kHeadDim, class RenderedProgram, Features kFeatures, class Workspace>
struct BackwardLoader {
  using Program = RenderedProgram;

  static constexpr int kKeys = tile_keys(kHeadDim);
  static constexpr int kPeriod = Program::kPeriod;
  static constexpr int kStages = Workspace::kStages;
  // Notes are read after their stage has been released, so their ring is longer.
  static constexpr int kNotes = 4;
  static_assert(kNotes > kStages);

  struct Shared {
    SharedTile<kKeys, kHeadDim> keys;
    SharedTile<kKeys, kHeadDim> values;
    SharedTile<kBackwardTileQueries, kHeadDim> queries[kStages];
    SharedTile<kBackwardTileQueries, kHeadDim> d_outputs[kStages];
    Workspace workspace;
    QueryStatistics statistics[kStages];
    TileNotes<Program> notes[kNotes];
    TicketQueue queue;
    Pipeline<1> key_pipe;
    Pipeline<kStages> stage_pipe;

    KEEL_DEVICE void init() {
      key_pipe.init(Workspace::kReaderWarps);
      stage_pipe.init(Workspace::kReaderWarps);
      if constexpr (requires { workspace.init(); }) workspace.init();
    }
  };

  // Early keys go first, since a causal mask gives them the most queries.
  struct Sweep {
    static constexpr Tiles kQueryTiles = backward_query_tiles(kPeriod);
    static constexpr Tiles kKeyTiles{kKeys, kPeriod};

    const BackwardArguments& arguments;
    Position origin;

    KEEL_DEVICE Sweep(const BackwardArguments& arguments, Item item) : arguments(arguments) {
      const u32 first_head = item.slice * arguments.heads_per_key_head;
      const u32 heads = arguments.program.heads;
      origin = {int(first_head / heads), int(first_head % heads), 0, kKeyTiles.first_of(item.rank)};
    }

    KEEL_DEVICE int count() const {
      return arguments.heads_per_key_head * kQueryTiles.count(arguments.program.queries);
    }

    // Items that take turns start at the last queries, where a causal mask has work for them all.
    KEEL_DEVICE Position tile(u32 i) const {
      const u32 tiles = kQueryTiles.count(arguments.program.queries);
      if constexpr (kFeatures.takes_turns) {
        const u32 heads = arguments.heads_per_key_head;
        return {origin.batch, origin.head + int(i % heads),
                kQueryTiles.first_of(tiles - 1 - i / heads), origin.key};
      }
      return {origin.batch, origin.head + int(i / tiles), kQueryTiles.first_of(i % tiles),
              origin.key};
    }

    KEEL_DEVICE u32 turn(const Position& tile) const {
      if constexpr (!kFeatures.takes_turns) return 0;
      return turn_of(arguments.query_tiles, query_tile_index(arguments.program, tile),
                     kKeyTiles.number_of(tile.key));
    }
  };

  KEEL_DEVICE static RowIndex key_rows(const BackwardArguments& arguments, const Position& tile) {
    return {tile.batch, int(u32(tile.head) / arguments.heads_per_key_head), tile.key};
  }

  // The tile's place among the statistics and the sums for dQ.
  KEEL_DEVICE static u32 query_tile_index(const ProgramArguments& program, const Position& tile) {
    return (tile.batch * program.heads + tile.head) * Sweep::kQueryTiles.count(program.queries) +
           Sweep::kQueryTiles.number_of(tile.query);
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
      const u32 stage = use % kStages;
      const RowIndex queries{tile.batch, tile.head, tile.query};
      full.arrive_expecting(2 * sizeof(shared.queries[0]) + sizeof(QueryStatistics) +
                            notes.windows.template kBytes<kBackwardTileQueries>);
      load_tile<kPeriod>(shared.queries[stage], arguments.query, queries, full);
      load_tile<kPeriod>(shared.d_outputs[stage], arguments.d_output, queries, full);
      load_bytes(shared.statistics[stage],
                 arguments.query_tiles.statistics + query_tile_index(arguments.program, tile),
                 full);
      notes.windows.template load<kBackwardTileQueries>(arguments.program, tile, full);

      if (starts_item) {
        Barrier& keys_full = shared.key_pipe.acquire(key_use++);
        keys_full.arrive_expecting(2 * sizeof(shared.keys));
        load_tile<kPeriod>(shared.keys, arguments.key, key_rows(arguments, tile), keys_full);
        load_tile<kPeriod>(shared.values, arguments.value, key_rows(arguments, tile), keys_full);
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
      rows.row += first_key() * kPeriod;
      ++use_;
      return rows;
    }

    // This warp's share of a half of the tile's sums for dQ, once it may add to them.
    KEEL_DEVICE auto& await_sums(int half) {
      const u32 tile = query_tile_index(arguments_.program, notes().ticket.tile);
      if constexpr (kFeatures.takes_turns) {
        turns_.begin(arguments_.query_tiles, tile, u32(warp_) % kTurnCounters, notes().ticket.turn);
      }
      return sums_of<kHeadDim>(arguments_.query_tiles, tile).chunks[half][warp_in_group()];
    }

    // The only tile of keys that these queries see has their whole dQ. Writing it out at once saves
    // four trips of float32 sums through memory, which would dominate under a very sparse mask.
    template <class Element>
    KEEL_DEVICE void deliver_d_query(Accumulator<kHeadDim / 2>& d_query, int half,
                                     Outbox<kHeadDim>& outbox) {
      if (warp_uniform(statistics().visitors == Visitors::kSeveral)) {
        outbox.add(d_query, await_sums(half));
        return;
      }
      const Position& tile = notes().ticket.tile;
      const int query = tile.query + warp_in_group() * kWarpRows * kPeriod;
      const int column = half * (kHeadDim / 2);
      d_query.scale_rows(arguments_.gradient_scale, arguments_.gradient_scale);
      outbox.template store<Element>(
          d_query, row_of<u16>(arguments_.d_query, tile.batch, tile.head, query) + column,
          arguments_.d_query.strides[2] * kPeriod,
          ceil_div(arguments_.program.queries - query, kPeriod), arguments_.head_dim - column);
    }

    // For a warp that keeps both dK and dV. `differentiate(d_key, d_value)` adds a tile's terms.
    template <class Element, class Differentiate>
    KEEL_DEVICE void sum_key_gradients(Outbox<kHeadDim>& outbox, Differentiate differentiate) {
      while (await_item()) {
        Accumulator<kHeadDim> d_key{};
        Accumulator<kHeadDim> d_value{};
        const RowIndex rows = sweep_item([&] { differentiate(d_key, d_value); });
        d_value.scale_rows(d_value_scale(), d_value_scale());
        outbox.template store<Element>(d_value, arguments_.d_value, rows);
        d_key.scale_rows(arguments_.gradient_scale, arguments_.gradient_scale);
        outbox.template store<Element>(d_key, arguments_.d_key, rows);
      }
      outbox.wait_until_sent();
    }

    KEEL_DEVICE void release_stage() { shared_.stage_pipe.release_as_warp(use_); }

    KEEL_DEVICE float d_value_scale() const {
      return kFeatures.drops ? arguments_.dropout.rule.scale : 1;
    }

    KEEL_DEVICE const auto& notes() const { return shared_.notes[use_ % kNotes]; }
    KEEL_DEVICE const auto& statistics() const { return shared_.statistics[stage()]; }
    KEEL_DEVICE u32 stage() const { return use_ % kStages; }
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
