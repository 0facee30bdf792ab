// The forward pass. A work item is 128 queries of one head, swept across the keys.
//
// The loader fills, and each consumer warp releases:
//   query    one buffer, for the whole item
//   keys     a ring, used once for each ticket; its barrier also announces the ticket's notes
//   values   a ring, used once for each tile, and one tile behind the keys
//
// Each consumer warpgroup owns 64 queries. It starts S = Q K^T for one tile and O += P V for the
// tile before, and runs the softmax of S under the second product. The two warpgroups take turns to
// start products, so that one's softmax also runs under the other's products.
#pragma once

#include "attention/cuda/kernels/dropout.cuh"
#include "attention/cuda/kernels/softmax.cuh"
#include "attention/sm90/kernels/roles.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

template <class Element, int kHeadDim, class RenderedProgram, Features kFeatures, int kKeys>
struct Forward {
  static constexpr Registers kRegisters{};
  static constexpr int kPeriod = RenderedProgram::kPeriod;
  static constexpr int kOutboxColumns = kHeadDim == kWideHeadDim ? kPanelColumns : kHeadDim;

  using Program = RenderedProgram;
  using Scores = Accumulator<kKeys>;
  using Softmax = OnlineSoftmax<Program::kKeepsScore>;

  static constexpr int kStages = 2;
  // Notes are read after their keys have been released, so their ring is longer.
  static constexpr int kNotes = 2 * kStages;

  struct Shared {
    SharedTile<kForwardTileQueries, kHeadDim> query;
    SharedTile<kKeys, kHeadDim> keys[kStages];
    SharedTile<kKeys, kHeadDim> values[kStages];
    Outbox<kOutboxColumns> outboxes[kConsumerWarps];
    TileNotes<Program> notes[kNotes];
    TicketQueue queue;
    Pipeline<1> query_pipe;
    Pipeline<kStages> key_pipe;
    Pipeline<kStages> value_pipe;

    KEEL_DEVICE void init() {
      query_pipe.init(kConsumerWarps);
      key_pipe.init(kConsumerWarps);
      value_pipe.init(kConsumerWarps);
    }
  };

  // Late queries go first, since a causal mask gives them the most keys. Late keys go first too:
  // they are the nearest, where position biases peak, so the softmax finds its reference early.
  struct Sweep {
    static constexpr Tiles kQueryTiles{kForwardTileQueries, kPeriod};
    static constexpr Tiles kKeyTiles{kKeys, kPeriod};

    const ProgramArguments& program;
    Position origin;

    KEEL_DEVICE Sweep(const ForwardArguments& arguments, Item item)
        : program(arguments.program),
          origin{item.slice / program.heads, item.slice % program.heads,
                 kQueryTiles.first_of(arguments.schedule.tiles - 1 - item.rank), 0} {}

    KEEL_DEVICE int count() const { return kKeyTiles.count(program.keys); }

    KEEL_DEVICE Position tile(int i) const {
      return {origin.batch, origin.head, origin.query, kKeyTiles.first_of(count() - 1 - i)};
    }

    KEEL_DEVICE u32 turn(const Position&) const { return 0; }
  };

  KEEL_DEVICE static void load(const ForwardArguments& arguments, Shared& shared) {
    u32 query_use = 0;
    u32 value_use = 0;
    const auto load_values = [&](RowIndex from) {
      Barrier& full = shared.value_pipe.acquire(value_use);
      full.arrive_expecting(sizeof(shared.values[0]));
      load_tile<kPeriod>(shared.values[value_use++ % kStages], arguments.value, from, full);
    };

    bool starts_item = true;
    RowIndex previous{};
    for (u32 use = 0;; ++use) {
      const Ticket ticket = shared.queue.take(use);
      const Position& tile = ticket.tile;
      const RowIndex queries{tile.batch, tile.head, tile.query};
      const RowIndex keys{tile.batch, int(u32(tile.head) / arguments.heads_per_key_head), tile.key};
      if (starts_item && ticket.flags & Ticket::kHasTile) {
        prefetch_tile<kHeadDim>(arguments.query, queries);
      }

      Barrier& full = shared.key_pipe.acquire(use);
      TileNotes<Program>& notes = shared.notes[use % kNotes];
      notes.ticket = ticket;
      if (!(ticket.flags & Ticket::kHasTile)) {
        full.arrive();
        if (ticket.flags & Ticket::kEndsWork) return;
        continue;
      }
      full.arrive_expecting(sizeof(shared.keys[0]) +
                            notes.windows.template kBytes<kForwardTileQueries>);
      load_tile<kPeriod>(shared.keys[use % kStages], arguments.key, keys, full);
      notes.windows.template load<kForwardTileQueries>(arguments.program, tile, full);

      if (starts_item) {
        Barrier& query_full = shared.query_pipe.acquire(query_use++);
        query_full.arrive_expecting(sizeof(shared.query));
        load_tile<kPeriod>(shared.query, arguments.query, queries, query_full);
      } else {
        load_values(previous);
      }
      previous = keys;
      starts_item = ticket.flags & Ticket::kEndsItem;
      if (starts_item) load_values(keys);
    }
  }

  class Consumer {
   public:
    KEEL_DEVICE Consumer(const ForwardArguments& arguments, Shared& shared, int warp)
        : arguments_(arguments), shared_(shared), warp_(warp) {}

    KEEL_DEVICE void run() {
      if (group() == 1) pass_turn();
      for (await_ticket(); !(flags_ & Ticket::kEndsWork); ++key_use_, await_ticket()) {
        Accumulator<kHeadDim> output{};
        Softmax softmax(arguments_.scale);
        if (flags_ & Ticket::kHasTile) {
          attend(output, softmax);
        } else {
          shared_.key_pipe.release_as_warp(key_use_);
        }
        store_output(output, softmax);
      }
      if (group() == 0) await_turn();
      Outbox<kOutboxColumns>::wait_until_sent();
    }

   private:
    KEEL_DEVICE void attend(Accumulator<kHeadDim>& output, Softmax& softmax) {
      shared_.query_pipe.wait(query_use_);
      auto query = rows_of(shared_.query, group() * kWarpgroupRows);
      Scores scores;
      await_turn();
      start_product<Element>(scores, query, rows_of(keys()));
      pass_turn();
      finish<0>(scores);

      // Every pass but the first starts with the previous tile's P V still running. Entering the
      // loop there keeps the program, which is most of the compile time, to a single copy.
      Fragment<kKeys> weights;
      for (bool first = true;; first = false) {
        shared_.key_pipe.release_as_warp(key_use_);
        apply_program(scores);
        const auto rescale = softmax.weigh(scores);
        if constexpr (kFeatures.drops) drop(scores, survivors());

        finish<0>(output, scores);
        if (!first) shared_.value_pipe.release_as_warp(value_use_ - 1);
        weights = narrow<Element>(scores);
        if (rescale.needed) output.scale_rows(rescale.factors[0], rescale.factors[1]);
        if (flags_ & Ticket::kEndsItem) break;

        ++key_use_;
        await_ticket();
        await_turn();
        start_product<Element>(scores, query, rows_of(keys()));
        start_adding_product<Element>(output, weights, columns_of(await_values()));
        ++value_use_;
        pass_turn();
        finish<1>(scores);
      }

      shared_.query_pipe.release_as_warp(query_use_++);
      start_adding_product<Element>(output, weights, columns_of(await_values()));
      finish<0>(output);
      shared_.value_pipe.release_as_warp(value_use_++);
    }

    KEEL_DEVICE void apply_program(Scores& scores) const {
      const auto corner =
          Pair<Program>::at(arguments_.program, notes(), first_row(), Scores::first_column());
      const auto for_each_pair = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < Scores::kSize; ++i) {
          visit(corner.moved(Scores::row_offset(i), Scores::column_offset(i)), scores[i]);
        }
      };
      if constexpr (!Program::kKeepsScore) {
        for_each_pair([&](const auto& pair, float& score) {
          score = Program::score(pair, score * arguments_.scale);
        });
      }
      if (flags_ & Ticket::kMasked) {
        for_each_pair([](const auto& pair, float& score) {
          score = Program::keep(pair) ? score : -kInfinity;
        });
      }
      if (flags_ & Ticket::kRagged) {
        for_each_pair([&](const auto& pair, float& score) {
          score = pair.key < arguments_.program.keys ? score : -kInfinity;
        });
      }
    }

    KEEL_DEVICE u64 survivors() const {
      const Position& tile = notes().ticket.tile;
      return kept_by_dropout<kKeys, false>(
          arguments_.dropout,
          {tile.batch, tile.head, tile.query + first_row(), tile.key + Scores::first_column()});
    }

    KEEL_DEVICE void store_output(Accumulator<kHeadDim>& output, const Softmax& softmax) {
      const ProgramArguments& program = arguments_.program;
      const Position tile = notes().ticket.tile;
      const typename Softmax::Total totals[2] = {softmax.total(0), softmax.total(1)};
      const float scale = kFeatures.drops ? arguments_.dropout.rule.scale : 1;
      output.scale_rows(totals[0].reciprocal * scale, totals[1].reciprocal * scale);
      shared_.outboxes[warp_].template store<Element>(
          output, arguments_.output,
          {tile.batch, tile.head, tile.query + warp_ * kWarpRows * kPeriod});

      const i64 slice_start = i64{tile.batch * program.heads + tile.head} * program.queries;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int query = tile.query + (first_row() + 8 * row) * kPeriod;
        const float greatest = kFeatures.finds_max_scores ? softmax.greatest(row) : 0;
        if (Scores::first_column() == 0 && query < program.queries) {
          arguments_.lse[slice_start + query] = totals[row].lse;
          arguments_.lse_residual[slice_start + query] = totals[row].lse_residual;
          if (kFeatures.finds_max_scores) arguments_.max_scores[slice_start + query] = greatest;
        }
      }
    }

    KEEL_DEVICE void await_ticket() {
      shared_.key_pipe.wait(key_use_);
      flags_ = warp_uniform(notes().ticket.flags);
    }

    KEEL_DEVICE const auto& await_values() const {
      shared_.value_pipe.wait(value_use_);
      return shared_.values[value_use_ % kStages];
    }

    KEEL_DEVICE void await_turn() const { among_consumers(1 + group()).sync(); }
    KEEL_DEVICE void pass_turn() const { among_consumers(2 - group()).arrive(); }

    KEEL_DEVICE const auto& keys() const { return shared_.keys[key_use_ % kStages]; }
    KEEL_DEVICE const auto& notes() const { return shared_.notes[key_use_ % kNotes]; }
    KEEL_DEVICE int group() const { return u32(warp_) / kWarpsPerGroup; }
    KEEL_DEVICE int first_row() const { return warp_ * kWarpRows + Scores::first_row(); }

    const ForwardArguments& arguments_;
    Shared& shared_;
    const int warp_;
    u32 flags_ = 0;  // Of the current ticket.
    u32 query_use_ = 0;
    u32 key_use_ = 0;
    u32 value_use_ = 0;
  };
};

}  // namespace keel::attention::sm90
