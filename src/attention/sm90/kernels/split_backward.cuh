// The backward pass whose two warpgroups split dQ between them, with tiles of 128 keys.
//
// Each consumer warpgroup owns 64 keys and keeps their dK and dV in registers. It holds scores
// transposed, so that P^T and dS^T feed the next products straight from registers:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dK += dS^T Q     dQ += dS K
//
// dQ sums over the keys of both warpgroups. They pool dS^T in shared memory, meet at a barrier, and
// each computes half of dQ's columns, which TMA adds to global memory. Every step between the
// products runs under a product that does not depend on it.
#pragma once

#include "attention/sm90/kernels/backward_pipeline.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"

namespace keel::attention::sm90 {

template <BackwardTiling kTiling>
struct SplitWorkspace {
  static constexpr int kReaderWarps = kBackwardWarps;
  static constexpr int kWriterWarps = kBackwardWarps;

  // A warpgroup passes a tile's barrier only when both are done with the tile before.
  PooledScores d_scores[2];
  Epilogue<kTiling.store_columns> epilogues[kBackwardWarps];
};

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline =
              BackwardPipeline<Operands, kTiling, kFeatures, Program, SplitWorkspace<kTiling>>>
struct SplitBackward : Pipeline {
  static constexpr Registers kRegisters = kTiling.reads_early ? kMostForConsumers : Registers{};

  class Consumer : Pipeline::Reader {
    using Reader = Pipeline::Reader;
    using Reader::arguments_, Reader::shared_, Reader::warp_, Reader::group, Reader::stage;
    using Element = typename Operands::Element;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;
    using Half = QueryHalf<Operands::kQkWidth>;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->sum_key_gradients(epilogue(), [&](auto& d_key, auto& d_value) {
        this->for_each_tile([&] { differentiate_tile(d_key, d_value); });
      });
    }

   private:
    // With the deltas in registers, the scores' gradients come at once after the weights. dV then
    // waits for them, and runs under the barrier instead.
    static constexpr bool kDelaysValues = kTiling.reads_early;

    KEEL_DEVICE void differentiate_tile(auto& d_key, auto& d_value) {
      const auto& queries = shared_.queries[stage()];
      const auto& d_outputs = shared_.d_outputs[stage()];
      auto& pooled = shared_.workspace.d_scores[tiles_++ % 2];
      const int first_key = group() * kWarpgroupRows;

      typename Gradients::Scores scores;
      typename Gradients::Scores d_weights;
      start_product<Element>(scores, rows_of(this->keys(), first_key), rows_of(queries));
      start_product<Element>(d_weights, rows_of(this->values(), first_key), rows_of(d_outputs));
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      const bool early_answer = this->is_only_visitor();

      const auto corrections =
          finish_and_read<1, kTiling.reads_early>(scores, [&] { return gradients.corrections(); });
      auto weights = gradients.weigh(scores, corrections);
      if (!kDelaysValues) start_adding_product<Element>(d_value, weights, columns_of(d_outputs));

      const auto deltas = finish_and_read<kDelaysValues ? 0 : 1, kDelaysValues>(
          d_weights, [&] { return gradients.deltas(); });
      auto d_scores = gradients.chain(scores, d_weights, deltas);
      store_fragment(pooled, warp_ * kWarpRows, d_scores);
      if (kDelaysValues) start_adding_product<Element>(d_value, weights, columns_of(d_outputs));
      fence_async_proxy();
      typename Half::Sums d_query;
      between_two_groups(1).sync();

      start_product<Element>(d_query, columns_of(pooled), Half::keys(this->keys(), group()));
      if (kDelaysValues) finish<1>(d_value);
      start_adding_product<Element>(d_key, d_scores, columns_of(queries));

      finish<1>(d_query, d_value);
      this->await_turn();
      this->template write_d_query<Half>(
          d_query, group(), kDelaysValues ? early_answer : this->is_only_visitor(), epilogue());
      finish<0>(d_key);
      this->release_stage();
    }

    KEEL_DEVICE auto& epilogue() const { return shared_.workspace.epilogues[warp_]; }

    u32 tiles_ = 0;
  };
};

}  // namespace keel::attention::sm90
