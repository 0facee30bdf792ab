// The backward pass for narrow heads, with tiles of 128 keys.
//
// Its products are too short to hide the steps between them, so three warpgroups run out of step
// and fill each other's gaps:
//
//   two consumers   64 keys each   S^T = K Q^T   dP^T = V dO^T   dV += P^T dO   dK += dS^T Q
//   the assistant   all 128        dQ += dS K
//
// The consumers hand dS^T to the assistant through the Pool.
#pragma once

#include "attention/sm90/kernels/backward_pipeline.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"

namespace keel::attention::sm90 {

template <int kWidth, BackwardTiling kTiling>
struct AssistedWorkspace {
  static constexpr int kReaderWarps = kBackwardWarps + kWarpsPerGroup;
  static constexpr int kWriterWarps = kWarpsPerGroup;
  static constexpr int kPoolReaderWarps = kWarpsPerGroup;

  PooledScores d_scores[2];
  Epilogue<2 * kWidth> query_epilogues[kWarpsPerGroup];  // Of float32 sums.
  Epilogue<kTiling.store_columns> key_epilogues[kBackwardWarps];
};

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline = BackwardPipeline<Operands, kTiling, kFeatures, Program,
                                            AssistedWorkspace<Operands::kQkWidth, kTiling>>>
struct AssistedBackward : Pipeline {
  static constexpr Registers kRegisters =
      Operands::kQkWidth <= 80 ? Registers{200, 72, 40} : Registers{200, 80, 32};
  using Reader = Pipeline::Reader;
  using Element = typename Operands::Element;

  class Consumer : Reader {
    using Reader::arguments_, Reader::shared_, Reader::warp_, Reader::stage;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;

    // In registers they spare shared memory, unless wider heads, a program or dropout need those.
    static constexpr bool kHoldsKeys = Operands::kQkWidth + Operands::kValueWidth <= 128 &&
                                       Program::kUnmodified &&
                                       kSame<typename Program::ValueTables, TableList<>> &&
                                       Program::kBlocks != Blocks::kAnySize && !kFeatures.drops;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->sum_key_gradients(shared_.workspace.key_epilogues[warp_],
                              [&](auto& d_key, auto& d_value) { sweep(d_key, d_value); });
    }

   private:
    // The next tile's S starts under this one's dK.
    KEEL_DEVICE void sweep(auto& d_key, auto& d_value) {
      auto keys = own_rows(this->keys());
      auto values = own_rows(this->values());
      typename Gradients::Scores scores;
      typename Gradients::Scores d_weights;
      start_product<Element>(scores, afresh(keys), rows_of(shared_.queries[stage()]));
      start_product<Element>(d_weights, afresh(values), rows_of(shared_.d_outputs[stage()]));
      finish<1>(scores);
      for (;;) {
        differentiate_tile(scores, d_weights, d_key, d_value);
        if (this->ends_item()) break;

        this->next_tile();
        start_product<Element>(scores, afresh(keys), rows_of(shared_.queries[stage()]));
        finish<1>(d_key, d_value);
        this->release_previous_stage();
        start_product<Element>(d_weights, afresh(values), rows_of(shared_.d_outputs[stage()]));
        finish<1>(scores);
      }
      finish<0>(d_key, d_value);
      this->release_stage();
    }

    // Starts dV and dK.
    KEEL_DEVICE void differentiate_tile(auto& scores, auto& d_weights, auto& d_key, auto& d_value) {
      const auto& queries = shared_.queries[stage()];
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      auto weights = gradients.weigh(scores, gradients.corrections());
      const auto deltas =
          finish_and_read<0, kTiling.reads_early>(d_weights, [&] { return gradients.deltas(); });
      start_adding_product<Element>(d_value, weights, columns_of(shared_.d_outputs[stage()]));

      auto d_scores = gradients.chain(scores, d_weights, deltas);
      start_adding_product<Element>(d_key, d_scores, columns_of(queries));
      shared_.pool.put(shared_.workspace.d_scores, pooled_++, warp_, d_scores);
    }

    KEEL_DEVICE auto own_rows(const auto& tile) const {
      if constexpr (kHoldsKeys) {
        return load_fragment(tile, warp_ * kWarpRows);
      } else {
        return rows_of(tile, this->group() * kWarpgroupRows);
      }
    }

    u32 pooled_ = 0;
  };

  class Assistant : Reader {
    using Reader::shared_;
    using Whole = WholeQuery<Operands::kQkWidth>;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->for_each_item(
          [&] { this->with_keys([&] { this->for_each_tile([&] { add_to_d_query(); }); }); });
      epilogue().wait_until_sent();
    }

   private:
    KEEL_DEVICE void add_to_d_query() {
      const bool is_only_visitor = this->release_stage_but_keep_visitor();
      typename Whole::Sums d_query;
      shared_.pool.template multiply<Element>(shared_.workspace.d_scores, pooled_++, d_query,
                                              columns_of(this->keys()));
      this->await_turn();
      this->template write_d_query<Whole>(this->notes().tile, d_query, 0, is_only_visitor,
                                          epilogue());
    }

    KEEL_DEVICE auto& epilogue() const {
      return shared_.workspace.query_epilogues[this->warp_in_group()];
    }

    u32 pooled_ = 0;
  };
};

}  // namespace keel::attention::sm90
