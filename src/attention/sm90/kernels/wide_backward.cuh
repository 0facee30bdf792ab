// The backward pass for heads of up to 256 dimensions, with tiles of 64 keys.
//
// A warpgroup has registers for only one of dK and dV, so the two share the products of the same
// keys, and each computes half of dQ's columns:
//
//   value side   S^T = K Q^T      weighs the scores, and hands them over    dV += P^T dO
//   key side     dP^T = V dO^T    chains them into dS^T, and pools that     dK += dS^T Q
//
// Barrier kWeighed announces the handover, and kPooled the pool. Each side reaches one only when it
// is done with what the other guards, so both buffers are single. There is no room to stage dQ for
// TMA, so threads add it to global memory themselves.
#pragma once

#include "attention/sm90/kernels/backward_loader.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

struct WideBackwardWorkspace {
  static constexpr int kStages = 2;
  static constexpr int kReaderWarps = kConsumerWarps;

  SharedTile<tile_keys(kWideHeadDim), kBackwardTileQueries> d_scores;
  // A warp's share serves as its outbox between items.
  union Handover {
    Chunks<kBackwardTileQueries> weighed;
    Outbox<kPanelColumns> outboxes[2];
  } handovers[kWarpsPerGroup];
};

template <class Element, int kHeadDim, class Program, Features kFeatures,
          class Loader = BackwardLoader<kHeadDim, Program, kFeatures, WideBackwardWorkspace>>
struct WideBackward : Loader {
  static constexpr Registers kRegisters{};

  class Consumer : Loader::Reader {
    using Reader = Loader::Reader;
    using Reader::arguments_, Reader::shared_, Reader::group, Reader::stage;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops>;

    static constexpr int kWeighed = 1;
    static constexpr int kPooled = 2;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      while (this->await_item()) {
        Accumulator<kHeadDim> sums{};
        const RowIndex rows = this->sweep_item([&] { differentiate_tile(sums); });
        const float scale = is_key_side() ? arguments_.gradient_scale : this->d_value_scale();
        sums.scale_rows(scale, scale);
        auto& outbox = handover().outboxes[group()];
        outbox.template store<Element>(sums, is_key_side() ? arguments_.d_key : arguments_.d_value,
                                       rows);
        outbox.wait_until_sent();
        among_consumers(kPooled).sync();  // The handover is free again.
      }
    }

   private:
    KEEL_DEVICE void differentiate_tile(Accumulator<kHeadDim>& sums) {
      const auto& queries = shared_.queries[stage()];
      const auto& d_outputs = shared_.d_outputs[stage()];
      auto& pooled = shared_.workspace.d_scores;

      typename Gradients::Scores product;
      start_product<Element>(product, rows_of(is_key_side() ? shared_.values : shared_.keys),
                             rows_of(is_key_side() ? d_outputs : queries));
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      finish<0>(product);

      typename Gradients::Operand operand;
      if (is_key_side()) {
        among_consumers(kWeighed).sync();
        operand = gradients.chain(read_chunks<kBackwardTileQueries>(handover().weighed), product);
        store_fragment(pooled, this->first_key(), operand);
        fence_async_proxy();
      } else {
        operand = gradients.weigh(product);
        write_chunks(handover().weighed, product);
        among_consumers(kWeighed).arrive();
      }
      start_adding_product<Element>(sums, operand, columns_of(is_key_side() ? queries : d_outputs));
      among_consumers(kPooled).sync();
      finish<0>(sums);  // dQ needs the operand's registers.
      this->release_stage();

      Accumulator<kHeadDim / 2> d_query;
      start_product<Element>(d_query, columns_of(pooled),
                             columns_of(shared_.keys, group() * (kHeadDim / 2)));
      finish<0>(d_query);
      add_chunks(this->await_sums(group()), d_query);
    }

    KEEL_DEVICE bool is_key_side() const { return group() == 1; }
    KEEL_DEVICE auto& handover() const {
      return shared_.workspace.handovers[this->warp_in_group()];
    }
  };
};

}  // namespace keel::attention::sm90
