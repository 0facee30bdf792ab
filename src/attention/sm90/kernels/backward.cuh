// The backward pass for heads of 72 to 128 dimensions, with tiles of 128 keys.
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

#include "attention/sm90/kernels/backward_loader.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

template <int kHeadDim>
struct BackwardWorkspace {
  static constexpr int kStages = 2;
  static constexpr int kReaderWarps = kConsumerWarps;

  // Guarded by the stages' pipeline: a stage is refilled only after all warps are done with it.
  SharedTile<kTileKeys, kBackwardTileQueries> d_scores[kStages];
  Outbox<kHeadDim> outboxes[kConsumerWarps];
};

template <class Element, int kHeadDim, class Program, Features kFeatures,
          class Loader = BackwardLoader<kHeadDim, Program, kFeatures, BackwardWorkspace<kHeadDim>>>
struct Backward : Loader {
  static constexpr Registers kRegisters{};

  class Consumer : Loader::Reader {
    using Reader = Loader::Reader;
    using Reader::arguments_, Reader::shared_, Reader::warp_;
    using Reader::group, Reader::notes, Reader::stage, Reader::statistics;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->template sum_key_gradients<Element>(
          outbox(), [&](auto& d_key, auto& d_value) { differentiate_tile(d_key, d_value); });
    }

   private:
    KEEL_DEVICE void differentiate_tile(Accumulator<kHeadDim>& d_key,
                                        Accumulator<kHeadDim>& d_value) {
      const auto& queries = shared_.queries[stage()];
      const auto& d_outputs = shared_.d_outputs[stage()];
      auto& pooled = shared_.workspace.d_scores[stage()];
      const int first_key = group() * kWarpgroupRows;

      typename Gradients::Scores scores;
      typename Gradients::Scores d_weights;
      start_product<Element>(scores, rows_of(shared_.keys, first_key), rows_of(queries));
      start_product<Element>(d_weights, rows_of(shared_.values, first_key), rows_of(d_outputs));
      const Gradients gradients(arguments_, notes(), statistics(), this->flags_, this->first_key());

      finish<1>(scores);
      auto weights = gradients.weigh(scores);
      start_adding_product<Element>(d_value, weights, columns_of(d_outputs));

      finish<1>(d_weights);
      auto d_scores = gradients.chain(scores, d_weights);
      store_fragment(pooled, warp_ * kWarpRows, d_scores);
      fence_async_proxy();
      Accumulator<kHeadDim / 2> d_query;
      among_consumers(1).sync();

      start_product<Element>(d_query, columns_of(pooled),
                             columns_of(shared_.keys, group() * (kHeadDim / 2)));
      start_adding_product<Element>(d_key, d_scores, columns_of(queries));

      finish<1>(d_query, d_value);
      this->template deliver_d_query<Element>(d_query, group(), outbox());
      finish<0>(d_key);
      this->release_stage();
    }

    KEEL_DEVICE auto& outbox() const { return shared_.workspace.outboxes[warp_]; }
  };
};

}  // namespace keel::attention::sm90
