// What the backward kernels share: their work items, and how these reach shared memory. An
// item is a tile of keys of one key head, swept across the queries of all the heads that share it.
//
// The producer fills, and each reading warp releases:
//   keys, values   one or two buffers, each for the whole item
//   stages         a ring of Q, dO and the queries' statistics
//
// A WorkTile uses one stage for each part of the columns. This launch's own part comes last, since
// the gradients need it after the scores are known.
#pragma once

#include "attention/sm90/kernels/key_shares.cuh"
#include "attention/sm90/kernels/pool.cuh"
#include "attention/sm90/kernels/query_gradient.cuh"
#include "attention/sm90/kernels/turns.cuh"

namespace keel::attention::sm90 {

// `Workspace` is the readers' own shared memory. It also says how many warps read the stages, how
// many write dQ, and how many read the Pool if it uses that.
template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Workspace>
struct BackwardPipeline {
  static constexpr TileShape kShape = kTiling.shape(Program::kPeriod);
  static constexpr bool kPacked = Program::kPacked;
  static constexpr int kPeriod = Program::kPeriod;
  static constexpr int kKeys = kShape.keys.rows;
  static constexpr int kParts = kTiling.parts;
  static constexpr bool kDeterministic = kFeatures.deterministic;
  static constexpr int kProducers = kDeterministic ? 3 : 1;
  static constexpr int kConsumerWarps = kBackwardWarps;
  // Notes are read after their stage has been released, so their ring is longer.
  static constexpr int kNotes = 4;
  static_assert(kNotes > kTiling.stages);

  using Element = typename Operands::Element;
  using Sweep = AcrossQueries<Program, kShape, kDeterministic, /*kMaySplit=*/true>;
  using Work = WorkTile<kPacked>;

  struct Shared {
    SharedTile<kKeys, Operands::kQkWidth> keys[kTiling.key_stages]
                                              [kParts];  // In the order of the stages.
    SharedTile<kKeys, Operands::kValueWidth> values[kTiling.key_stages][kParts];
    SharedTile<kBackwardTileQueries, Operands::kQkWidth> queries[kTiling.stages];
    SharedTile<kBackwardTileQueries, Operands::kValueWidth> d_outputs[kTiling.stages];
    Workspace workspace;
    TileStatistics statistics[kTiling.stages];
    TileNotes<Program> notes[kNotes];
    TileQueue<Work> queue;
    Pipeline<kTiling.key_stages> key_pipe;
    Pipeline<kTiling.stages> stage_pipe;
    Pool pool;
    Turns turns;

    KEEL_DEVICE void init() {
      key_pipe.init(Workspace::kReaderWarps);
      stage_pipe.init(Workspace::kReaderWarps);
      if (kDeterministic) turns.init(Workspace::kWriterWarps);
      if constexpr (requires { Workspace::kPoolReaderWarps; })
        pool.init(Workspace::kPoolReaderWarps);
    }
  };

  KEEL_DEVICE static u32 predecessor_of(const ProgramArguments& program, const Sequence& sequence,
                                        const Position& tile) {
    if constexpr (!kDeterministic) return 0;
    const AcrossKeys<Program, kShape> row(sequence, tile);
    const Tile before = TileSearch(program, row).next();
    return before.is(Tile::kExists) ? mark_of(before.corner) : 0;
  }

  KEEL_DEVICE static void produce(const BackwardArguments& arguments, Shared& shared,
                                  int producer) {
    if (!kDeterministic || producer == 0) {
      load_tiles(arguments, shared);
    } else if (producer == 1) {
      grant_turns(arguments, shared);
    } else {
      pass_turns_on(arguments, shared);
    }
  }

  // A reading warp's place in the stream of tiles.
  class Reader {
   public:
    KEEL_DEVICE Reader(const BackwardArguments& arguments, Shared& shared, int warp)
        : arguments_(arguments), shared_(shared), warp_(warp) {}

   protected:
    // Calls `visit` at the first tile of each item, which it leaves at the last.
    KEEL_DEVICE void for_each_item(auto visit) {
      for (await_tile(); !(flags_ & Work::kEndsWork); next_tile()) visit();
    }

    // Unless the item is empty, `sweep` goes through its tiles and releases their stages.
    KEEL_DEVICE void with_keys(auto sweep) {
      if (!(flags_ & Tile::kExists)) {
        for (int step = 0; step < kParts; ++step) {
          await_stage(step);
          release_stage(step);
        }
        return;
      }
      shared_.key_pipe.wait(key_use_);
      sweep();
      shared_.key_pipe.release_as_warp(key_use_++);
      end_turn();
    }

    KEEL_DEVICE void for_each_tile(auto visit) {
      for (;; next_tile()) {
        visit();
        if (ends_item()) break;
      }
    }

    KEEL_DEVICE bool ends_item() const { return flags_ & Work::kEndsItem; }

    KEEL_DEVICE void next_tile() {
      use_ += kParts;
      await_tile();
    }

    // For a warp that keeps both dK and dV. `sweep(d_key, d_value)` adds an item's terms.
    KEEL_DEVICE void sum_key_gradients(auto& epilogue, auto sweep) {
      for_each_item([&] {
        Accumulator<Operands::kQkWidth> d_key{};
        Accumulator<Operands::kValueWidth> d_value{};
        with_keys([&] { sweep(d_key, d_value); });
        store_key_gradient(epilogue, d_value, /*is_value=*/true);
        store_key_gradient(epilogue, d_key, /*is_value=*/false);
      });
      epilogue.wait_until_sent();
    }

    KEEL_DEVICE void store_key_gradient(auto& epilogue, auto& sums, bool is_value) const {
      const CallArguments& call = arguments_.call;
      const Work& tile = notes().tile;
      const Sequence sequence = tile.sequence(call.program);
      const float value_scale = kFeatures.drops ? call.dropout.rule.scale : 1;
      scale_key_gradient<kPacked>(sums, is_value ? value_scale : arguments_.gradient_scale,
                                  sequence, tile.corner.key + first_key());
      const MappedTensor& to = is_value ? arguments_.d_value : arguments_.d_key;
      if (kParts > 1 && to.matrices.columns == 0) return;
      const Rows rows = key_slots<kPacked>(sequence, tile.key_head(call), tile.corner.key)
                            .moved(first_key() * kPeriod);
      if (call.schedule.splits == 1) {
        epilogue.template store<Element, Program>(sums, to, rows);
      } else {
        store_share<kPeriod>(is_value ? arguments_.value_shares : arguments_.key_shares,
                             flags_ / Work::kSplitUnit, rows, sums);
      }
    }

    // Once before each `write_d_query`.
    KEEL_DEVICE void await_turn() {
      end_turn();
      if (kDeterministic) shared_.turns.await_grant(turn_);
      has_turn_ = kDeterministic;
    }

    // For this warp's strip of the tile.
    template <class Share>
    KEEL_DEVICE void write_d_query(const Work& tile, typename Share::Sums& d_query, int half,
                                   bool is_only_visitor, auto& epilogue) {
      write_query_gradient<Operands, Program, Share>(arguments_, tile, is_only_visitor,
                                                     warp_in_group(), half, d_query, epilogue);
    }

    // Until the stage is released.
    KEEL_DEVICE bool is_only_visitor() const {
      return warp_uniform(statistics().visitors == Visitors::kOne);
    }

    // The same, for an answer that is used only later. Unless the fence waits for the load, the
    // release can overtake it.
    KEEL_DEVICE bool release_stage_but_keep_visitor() {
      const bool is_only = is_only_visitor();
      fence_async_proxy();
      release_stage();
      return is_only;
    }

    KEEL_DEVICE u32 stage(int step = kParts - 1) const {
      return shared_.stage_pipe.stage(use_ + step);
    }
    KEEL_DEVICE void await_stage(int step) const {
      if (step > 0) shared_.stage_pipe.wait(use_ + step);
    }
    KEEL_DEVICE void release_stage(int step = kParts - 1) {
      shared_.stage_pipe.release_as_warp(use_ + step);
    }
    KEEL_DEVICE void release_previous_stage() { release_stage(-1); }

    KEEL_DEVICE const auto& notes(int tiles_ago = 0) const {
      return shared_.notes[(use_ / kParts - tiles_ago) % kNotes];
    }
    KEEL_DEVICE const auto& keys(int step = 0) const {
      return shared_.keys[shared_.key_pipe.stage(key_use_)][step];
    }
    KEEL_DEVICE const auto& values(int step = 0) const {
      return shared_.values[shared_.key_pipe.stage(key_use_)][step];
    }
    KEEL_DEVICE const auto& statistics() const { return shared_.statistics[stage()]; }
    KEEL_DEVICE int group() const { return u32(warp_) / kWarpsPerGroup; }
    KEEL_DEVICE int warp_in_group() const { return u32(warp_) % kWarpsPerGroup; }
    KEEL_DEVICE int first_key() const {
      return (kKeys == kWarpgroupRows ? warp_in_group() : warp_) * kWarpRows;
    }

    const BackwardArguments& arguments_;
    Shared& shared_;
    const int warp_;
    u32 flags_ = 0;  // Of the current tile.

   private:
    KEEL_DEVICE void await_tile() {
      shared_.stage_pipe.wait(use_);
      flags_ = warp_uniform(notes().tile.flags);
    }

    // Additions take long to land, so a turn ends only when the next begins, or with its item.
    KEEL_DEVICE void end_turn() {
      if (has_turn_) shared_.turns.end_as_warp(turn_++);
      has_turn_ = false;
    }

    u32 use_ = 0;  // Of the current tile's first stage.
    u32 key_use_ = 0;
    u32 turn_ = 0;
    bool has_turn_ = false;
  };

 private:
  KEEL_DEVICE static void load_tiles(const BackwardArguments& arguments, Shared& shared) {
    u32 key_use = 0;
    bool starts_item = true;
    for (u32 taken = 0;; ++taken) {
      const Work tile = shared.queue.take(taken);
      const bool loads_keys = starts_item && tile.is(Tile::kExists);
      if (loads_keys) in_one_lane([&] { prefetch_keys(arguments, tile); });
      if (tile.is(Tile::kExists)) prefetch_rows<Program, kShape>(arguments.call.program, tile);
#pragma unroll
      for (int step = 0; step < kParts; ++step) {
        Barrier& full = shared.stage_pipe.acquire(taken * kParts + step);
        in_one_lane([&] { load_stage(arguments, shared, tile, taken, step, full); });
        if (tile.is(Work::kEndsWork)) return;
        if (step == 0 && loads_keys) {
          Barrier& keys_full = shared.key_pipe.acquire(key_use);
          in_one_lane([&] { load_keys(arguments, shared, tile, key_use, keys_full); });
          ++key_use;
        }
      }
      starts_item = tile.is(Work::kEndsItem);
    }
  }

  KEEL_DEVICE static u32* counter_of(const BackwardArguments& arguments, const Work& tile) {
    return &scratch_of<Operands, Program>(arguments, tile).statistics().turn;
  }

  KEEL_DEVICE static void grant_turns(const BackwardArguments& arguments, Shared& shared) {
    for (u32 taken = 0, turn = 0;; ++taken) {
      const Work tile = shared.queue.take(taken);
      if (tile.is(Work::kEndsWork)) return;
      if (tile.is(Tile::kExists))
        shared.turns.grant(turn++, counter_of(arguments, tile), tile.predecessor);
    }
  }

  // It takes the next tile before it waits, since it lags and would otherwise clog the queue.
  KEEL_DEVICE static void pass_turns_on(const BackwardArguments& arguments, Shared& shared) {
    u32* counter = nullptr;
    for (u32 taken = 0, turn = 0, mark = 0;; ++taken) {
      const Work tile = shared.queue.take(taken);
      if (counter != nullptr) shared.turns.pass_on(turn++, counter, mark);
      if (tile.is(Work::kEndsWork)) return;
      counter = tile.is(Tile::kExists) ? counter_of(arguments, tile) : nullptr;
      mark = mark_of(tile.corner);
    }
  }

  // The part of the columns that a tile's `step`-th stage holds.
  KEEL_DEVICE static int part_at(const BackwardArguments& arguments, int step) {
    return kParts == 1 ? 0 : u32(arguments.part + 1 + step) % kParts;
  }

  KEEL_DEVICE static void load_pair(auto& qk_tile, const TensorMap& qk_map, auto& value_tile,
                                    const TensorMap& value_map, const Rows& rows, int part,
                                    Barrier& full) {
    load_tile<kPeriod>(qk_tile, qk_map, index_in_map<kPacked>(rows, part * Operands::kQkWidth),
                       full);
    load_tile<kPeriod>(value_tile, value_map,
                       index_in_map<kPacked>(rows, part * Operands::kValueWidth), full);
  }

  KEEL_DEVICE static void prefetch_keys(const BackwardArguments& arguments, const Work& tile) {
    const auto keys = index_in_map<kPacked>(tile.keys(arguments.call));
    prefetch_tile<kParts * Operands::kQkWidth>(arguments.key, keys);
    prefetch_tile<kParts * Operands::kValueWidth>(arguments.value, keys);
  }

  KEEL_DEVICE static void load_keys(const BackwardArguments& arguments, Shared& shared,
                                    const Work& tile, u32 use, Barrier& full) {
    auto& keys = shared.keys[shared.key_pipe.stage(use)];
    auto& values = shared.values[shared.key_pipe.stage(use)];
    full.arrive_expecting(sizeof(keys) + sizeof(values));
#pragma unroll
    for (int step = 0; step < kParts; ++step) {
      load_pair(keys[step], arguments.key, values[step], arguments.value, tile.keys(arguments.call),
                part_at(arguments, step), full);
    }
  }

  KEEL_DEVICE static void load_stage(const BackwardArguments& arguments, Shared& shared,
                                     const Work& tile, u32 taken, int step, Barrier& full) {
    TileNotes<Program>& notes = shared.notes[taken % kNotes];
    if (step == 0) notes.tile = tile;
    if (!tile.is(Tile::kExists)) {
      full.arrive();
      return;
    }
    const ProgramArguments& program = arguments.call.program;
    const u32 stage = shared.stage_pipe.stage(taken * kParts + step);
    const bool is_own = step == kParts - 1;
    constexpr u32 kOwnBytes =
        sizeof(TileStatistics) + TileNotes<Program>::template kWindowsBytes<kBackwardTileQueries>;
    full.arrive_expecting(sizeof(shared.queries[0]) + sizeof(shared.d_outputs[0]) +
                          (is_own ? kOwnBytes : 0));
    load_pair(shared.queries[stage], arguments.query, shared.d_outputs[stage], arguments.d_output,
              tile.queries(arguments.call), part_at(arguments, step), full);
    if (!is_own) return;
    load_bytes(shared.statistics[stage],
               &scratch_of<Operands, Program>(arguments, tile).statistics(), full);
    notes.template load_windows<kBackwardTileQueries>(program, tile.corner, full);
  }
};

}  // namespace keel::attention::sm90
