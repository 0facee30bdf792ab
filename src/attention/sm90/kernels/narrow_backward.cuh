// The backward pass for heads of up to 64 dimensions, with tiles of 128 keys.
//
// Its products are too short to hide the steps between them, so three warpgroups run out of step
// and fill each other's gaps:
//
//   two consumers   64 keys each   S^T = K Q^T   dP^T = V dO^T   dV += P^T dO   dK += dS^T Q
//   the assistant   all 128        dQ += dS K
//
// The consumers pool dS^T in a ring, and announce it through `pooled`. They never wait for the
// assistant but through the stages' pipeline, which also guards that ring.
#pragma once

#include "attention/sm90/kernels/backward_loader.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

struct NarrowBackwardWorkspace {
  static constexpr int kStages = 3;
  static constexpr int kReaderWarps = kConsumerWarps + kWarpsPerGroup;

  SharedTile<kTileKeys, kBackwardTileQueries> d_scores[kStages];
  Outbox<kNarrowHeadDim> key_outboxes[kConsumerWarps];
  Outbox<kNarrowHeadDim> query_outboxes[kWarpsPerGroup][2];
  Barrier pooled[kStages];

  KEEL_DEVICE void init() {
    for (Barrier& barrier : pooled) barrier.init(kConsumerWarps);
  }
};

template <class Element, int kHeadDim, class Program, Features kFeatures,
          class Loader = BackwardLoader<kHeadDim, Program, kFeatures, NarrowBackwardWorkspace>>
struct NarrowBackward : Loader {
  static constexpr Registers kRegisters{.consumers = 200, .assistants = 72};
  using Loader::kStages;
  using Reader = Loader::Reader;

  class Consumer : Reader {
    using Reader::arguments_, Reader::shared_, Reader::warp_, Reader::stage;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;

    // In registers they spare shared memory, unless a program or dropout needs those.
    static constexpr bool kHoldsKeys = Program::kKeepsScore &&
                                       kSame<typename Program::ValueTables, TableList<>> &&
                                       Program::kBlocks != Blocks::kAnySize && !kFeatures.drops;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->template sum_key_gradients<Element>(
          shared_.workspace.key_outboxes[warp_],
          [&](auto& d_key, auto& d_value) { differentiate_tile(d_key, d_value); });
    }

   private:
    KEEL_DEVICE void differentiate_tile(Accumulator<kHeadDim>& d_key,
                                        Accumulator<kHeadDim>& d_value) {
      const auto& queries = shared_.queries[stage()];
      const auto& d_outputs = shared_.d_outputs[stage()];

      if (kHoldsKeys && starts_item_) {
        held_keys_ = load_fragment(shared_.keys, warp_ * kWarpRows);
        held_values_ = load_fragment(shared_.values, warp_ * kWarpRows);
      }
      starts_item_ = this->flags_ & Ticket::kEndsItem;

      typename Gradients::Scores scores;
      typename Gradients::Scores d_weights;
      start_product<Element>(scores, own_rows(shared_.keys, held_keys_), rows_of(queries));
      start_product<Element>(d_weights, own_rows(shared_.values, held_values_), rows_of(d_outputs));
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());

      finish<1>(scores);
      auto weights = gradients.weigh(scores);
      start_adding_product<Element>(d_value, weights, columns_of(d_outputs));

      finish<1>(d_weights);
      auto d_scores = gradients.chain(scores, d_weights);
      pool(d_scores);
      start_adding_product<Element>(d_key, d_scores, columns_of(queries));
      finish<0>(d_key, d_value);
      this->release_stage();
    }

    KEEL_DEVICE decltype(auto) own_rows(const auto& tile, Fragment<kHeadDim>& held) const {
      if constexpr (kHoldsKeys) {
        return held;
      } else {
        return rows_of(tile, this->group() * kWarpgroupRows);
      }
    }

    KEEL_DEVICE void pool(const typename Gradients::Operand& d_scores) {
      const u32 slot = tiles_++ % kStages;
      store_fragment(shared_.workspace.d_scores[slot], warp_ * kWarpRows, d_scores);
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) shared_.workspace.pooled[slot].arrive();
    }

    u32 tiles_ = 0;
    bool starts_item_ = true;
    Fragment<kHeadDim> held_keys_;
    Fragment<kHeadDim> held_values_;
  };

  class Assistant : Reader {
    using Reader::shared_;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      while (this->await_item()) this->sweep_item([&] { add_to_d_query(); });
      Outbox<kHeadDim>::wait_until_sent();
    }

   private:
    KEEL_DEVICE void add_to_d_query() {
      NarrowBackwardWorkspace& workspace = shared_.workspace;
      const u32 slot = tiles_ % kStages;
      workspace.pooled[slot].wait(tiles_++ / kStages % 2);
      Accumulator<kHeadDim> d_query;
      start_product<Element>(d_query, columns_of(workspace.d_scores[slot]),
                             columns_of(shared_.keys));
      finish<0>(d_query);

      struct Halves {
        Accumulator<kHeadDim / 2> halves[2];
      };
      auto split = __builtin_bit_cast(Halves, d_query);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        this->template deliver_d_query<Element>(
            split.halves[half], half, workspace.query_outboxes[this->warp_in_group()][half]);
      }
      this->release_stage();
    }

    u32 tiles_ = 0;
  };
};

}  // namespace keel::attention::sm90
