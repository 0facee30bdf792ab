// The backward pass for heads whose dK and dV leave registers for only one matrix of scores, such
// as 192 and 128. It has tiles of 128 keys, and each consumer warpgroup owns 64 of them:
//
//   S^T = K Q^T   |   dP^T = V dO^T   dV += P^T dO   |   dK += dS^T Q   |   dQ += dS K
//
// A warpgroup waits at each bar, so the two must run out of step and fill each other's gaps. Each
// therefore computes its half of dQ one tile late, when the other's dS^T has long reached the Pool.
// The weights are kept only in 16 bits, so this takes no program whose slope varies, and no
// dropout.
#pragma once

#include "attention/sm90/kernels/backward_pipeline.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"

namespace keel::attention::sm90 {

template <BackwardTiling kTiling>
struct LeanWorkspace {
  static constexpr int kReaderWarps = kBackwardWarps;
  static constexpr int kWriterWarps = kBackwardWarps;
  static constexpr int kPoolReaderWarps = kBackwardWarps;

  PooledScores d_scores[2];
  Epilogue<kTiling.store_columns> epilogues[kBackwardWarps];
};

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline =
              BackwardPipeline<Operands, kTiling, kFeatures, Program, LeanWorkspace<kTiling>>>
struct LeanBackward : Pipeline {
  static_assert(Program::kConstantSlope && !Program::kTrainsOnScores && !kFeatures.drops);
  static_assert(Pipeline::kNotes > kTiling.stages + 1, "dQ reads the notes of the tile before");
  static constexpr Registers kRegisters = kMostForConsumers;

  class Consumer : Pipeline::Reader {
    using Reader = Pipeline::Reader;
    using Reader::arguments_, Reader::shared_, Reader::warp_, Reader::group, Reader::stage;
    using Element = typename Operands::Element;
    using Gradients = ScoreGradients<Element, Program, false>;
    using Half = QueryHalf<Operands::kQkWidth>;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->sum_key_gradients(epilogue(), [&](auto& d_key, auto& d_value) {
        this->for_each_tile([&] {
          differentiate_keys(d_key, d_value);
          const bool is_only_visitor = this->release_stage_but_keep_visitor();
          if (late_ != Visitors::kNone) add_to_d_query(1);
          late_ = is_only_visitor ? Visitors::kOne : Visitors::kSeveral;
        });
        add_to_d_query(0);
        late_ = Visitors::kNone;
      });
    }

   private:
    KEEL_DEVICE void differentiate_keys(auto& d_key, auto& d_value) {
      const auto& queries = shared_.queries[stage()];
      const auto& d_outputs = shared_.d_outputs[stage()];
      const int first_key = group() * kWarpgroupRows;

      typename Gradients::Scores scores;
      start_product<Element>(scores, rows_of(this->keys(), first_key), rows_of(queries));
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      finish<0>(scores);
      auto weights = gradients.weigh(scores, gradients.corrections());

      typename Gradients::Scores d_weights;
      start_product<Element>(d_weights, rows_of(this->values(), first_key), rows_of(d_outputs));
      start_adding_product<Element>(d_value, weights, columns_of(d_outputs));
      finish<0>(d_weights, d_value, weights);
      auto d_scores = gradients.chain(widen<Element>(weights), d_weights, gradients.deltas());

      start_adding_product<Element>(d_key, d_scores, columns_of(queries));
      shared_.pool.put(shared_.workspace.d_scores, multiplied_ + (late_ != Visitors::kNone), warp_,
                       d_scores);
      finish<0>(d_key);
    }

    KEEL_DEVICE void add_to_d_query(int tiles_ago) {
      typename Half::Sums d_query;
      shared_.pool.template multiply<Element>(shared_.workspace.d_scores, multiplied_++, d_query,
                                              Half::keys(this->keys(), group()));
      this->await_turn();
      this->template write_d_query<Half>(this->notes(tiles_ago).tile, d_query, group(),
                                         late_ == Visitors::kOne, epilogue());
    }

    KEEL_DEVICE auto& epilogue() const { return shared_.workspace.epilogues[warp_]; }

    u32 multiplied_ = 0;
    Visitors late_ = Visitors::kNone;  // Of the tile whose dQ is still to come, if there is one.
  };
};

}  // namespace keel::attention::sm90
