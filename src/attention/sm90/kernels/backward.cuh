// The backward pass for heads of up to 128 dimensions, with tiles of 128 keys.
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
  // Guarded by the stages' pipeline: a stage is refilled only after all warps are done with it.
  SharedTile<kTileKeys, kBackwardTileQueries> d_scores[kBackwardStages];
  Outbox<kHeadDim> outboxes[kConsumerWarps];
};

template <class Element, int kHeadDim, class Program, Features kFeatures,
          class Loader = BackwardLoader<kHeadDim, Program, kFeatures, BackwardWorkspace<kHeadDim>>>
struct Backward : Loader {
  class Consumer : Loader::Reader {
    using Reader = Loader::Reader;
    using Reader::arguments_, Reader::shared_, Reader::warp_;
    using Reader::group, Reader::notes, Reader::stage, Reader::statistics;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      while (this->await_item()) {
        Accumulator<kHeadDim> d_key{};
        Accumulator<kHeadDim> d_value{};
        const RowIndex rows = this->sweep_item([&] { differentiate_tile(d_key, d_value); });
        d_value.scale_rows(this->d_value_scale(), this->d_value_scale());
        outbox().template store<Element>(d_value, arguments_.d_value, rows);
        d_key.scale_rows(arguments_.gradient_scale, arguments_.gradient_scale);
        outbox().template store<Element>(d_key, arguments_.d_key, rows);
      }
      outbox().wait_until_sent();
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
      NamedBarrier<kConsumerThreads>{1}.sync();

      start_product<Element>(d_query, columns_of(pooled),
                             columns_of(shared_.keys, group() * (kHeadDim / 2)));
      start_adding_product<Element>(d_key, d_scores, columns_of(queries));

      finish<1>(d_query, d_value);
      deliver_d_query(d_query);
      finish<0>(d_key);
      this->release_stage();
    }

    // The only tile of keys that these queries see has their whole dQ. Writing it out at once saves
    // four trips of float32 sums through memory, which would dominate under a very sparse mask.
    KEEL_DEVICE void deliver_d_query(Accumulator<kHeadDim / 2>& d_query) {
      if (warp_uniform(statistics().visitors == Visitors::kSeveral)) {
        outbox().add(d_query, this->await_sums());
        return;
      }
      const Position& tile = notes().ticket.tile;
      const int query = tile.query + this->warp_in_group() * kWarpRows;
      const int column = group() * (kHeadDim / 2);
      d_query.scale_rows(arguments_.gradient_scale, arguments_.gradient_scale);
      outbox().template store<Element>(
          d_query, row_of<u16>(arguments_.d_query, tile.batch, tile.head, query) + column,
          arguments_.d_query.strides[2], arguments_.program.queries - query,
          arguments_.head_dim - column);
    }

    KEEL_DEVICE auto& outbox() const { return shared_.workspace.outboxes[warp_]; }
  };
};

}  // namespace keel::attention::sm90
