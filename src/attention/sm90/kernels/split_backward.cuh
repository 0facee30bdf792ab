// The backward pass whose two warpgroups split dQ between them, with tiles of 128 keys.
//
// Each consumer warpgroup owns 64 keys and keeps their dK and dV in registers. It holds scores
// transposed, so that P^T and dS^T feed the next products straight from registers:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dK += dS^T Q     dQ += dS K
//
// dQ sums over the keys of both warpgroups. They pool dS^T in shared memory, and each computes half
// of dQ's columns one tile late, which TMA adds to global memory.
//
// They play ping-pong, with a turn for S and dP, and another for dQ, dV and dK. Those turns also
// guard the pool: a warpgroup ends the second only when its dS^T is there and its dQ is complete.
#pragma once

#include "attention/sm90/kernels/backward_pipeline.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"

namespace keel::attention::sm90 {

template <BackwardTiling kTiling>
struct SplitWorkspace {
  static constexpr int kReaderWarps = kBackwardWarps;
  static constexpr int kWriterWarps = kBackwardWarps;

  PooledScores d_scores[2];
  Epilogue<kTiling.store_columns> epilogues[kBackwardWarps];
};

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline =
              BackwardPipeline<Operands, kTiling, kFeatures, Program, SplitWorkspace<kTiling>>>
struct SplitBackward : Pipeline {
  static constexpr Registers kRegisters = kMostForConsumers;

  class Consumer : Pipeline::Reader {
    using Reader = Pipeline::Reader;
    using Reader::arguments_, Reader::shared_, Reader::warp_, Reader::group, Reader::stage;
    using Element = typename Operands::Element;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;
    using Half = QueryHalf<Operands::kQkWidth>;
    using Work = typename Pipeline::Work;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      ping_pong().play([&] {
        this->sum_key_gradients(epilogue(),
                                [&](auto& d_key, auto& d_value) { sweep(d_key, d_value); });
      });
    }

   private:
    KEEL_DEVICE void sweep(auto& d_key, auto& d_value) {
      Visitors late = Visitors::kNone;  // Of the tile whose dQ is still to come, if there is one.
      this->for_each_tile([&] { late = differentiate_tile(d_key, d_value, late); });

      typename Half::Sums d_query;
      ping_pong().wait();
      start_d_query(d_query);
      ping_pong().pass();
      const Work tile = this->notes().tile;
      finish<0>(d_query);
      add_to_d_query(tile, late, d_query);
    }

    KEEL_DEVICE Visitors differentiate_tile(auto& d_key, auto& d_value, Visitors late) {
      auto [weights, d_scores] = differentiate_scores();
      store_fragment(shared_.workspace.d_scores[tiles_ % 2], warp_ * kWarpRows, d_scores);
      const Work previous = this->notes(1).tile;
      const Visitors visitors = this->statistics().visitors;
      const auto start_key_gradients = [&] {
        start_adding_product<Element>(d_value, weights, columns_of(shared_.d_outputs[stage()]));
        start_adding_product<Element>(d_key, d_scores, columns_of(shared_.queries[stage()]));
        fence_async_proxy();
      };

      // ptxas serialises products unless each branch finishes those that it starts.
      ping_pong().wait();
      if (late != Visitors::kNone) {
        typename Half::Sums d_query;
        start_d_query(d_query);
        start_key_gradients();
        finish<2>(d_query);
        ping_pong().pass();
        // Products from registers leave shared memory the time for these stores.
        add_to_d_query(previous, late, d_query);
        finish<0>(d_key, d_value);
      } else {
        start_key_gradients();
        ping_pong().pass();
        finish<0>(d_key, d_value);
      }
      this->release_stage();
      ++tiles_;
      return warp_uniform(visitors == Visitors::kOne) ? Visitors::kOne : Visitors::kSeveral;
    }

    struct Factors {
      typename Gradients::Operand weights, d_scores;
    };

    KEEL_DEVICE Factors differentiate_scores() const {
      const int first_key = group() * kWarpgroupRows;
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      typename Gradients::OfQueries corrections;
      if (kTiling.reads_early) corrections = gradients.corrections();

      typename Gradients::Scores scores;
      typename Gradients::Scores d_weights;
      ping_pong().wait();
      start_product<Element>(scores, rows_of(this->keys(), first_key),
                             rows_of(shared_.queries[stage()]));
      start_product<Element>(d_weights, rows_of(this->values(), first_key),
                             rows_of(shared_.d_outputs[stage()]));
      ping_pong().pass();

      finish<1>(scores);
      if (!kTiling.reads_early) corrections = gradients.corrections();
      const auto weights = gradients.weigh(scores, corrections);
      const auto deltas =
          finish_and_read<0, kTiling.reads_early>(d_weights, [&] { return gradients.deltas(); });
      return {weights, gradients.chain(scores, d_weights, deltas)};
    }

    // For the last tile that has ended.
    KEEL_DEVICE void start_d_query(auto& d_query) const {
      start_product<Element>(d_query, columns_of(shared_.workspace.d_scores[(tiles_ + 1) % 2]),
                             Half::keys(this->keys(), group()));
    }

    KEEL_DEVICE void add_to_d_query(const Work& tile, Visitors visitors, auto& d_query) {
      this->await_turn();
      this->template write_d_query<Half>(tile, d_query, group(), visitors == Visitors::kOne,
                                         epilogue());
    }

    KEEL_DEVICE PingPong<2> ping_pong() const { return {group()}; }
    KEEL_DEVICE auto& epilogue() const { return shared_.workspace.epilogues[warp_]; }

    u32 tiles_ = 0;
  };
};

}  // namespace keel::attention::sm90
