// The backward pass for wide heads, with tiles of 64 keys.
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
//
// Above a width of 256 the gradients are computed in parts, each of which needs all of S and dP.
#pragma once

#include "attention/sm90/kernels/backward_pipeline.cuh"
#include "attention/sm90/kernels/prepare.cuh"
#include "attention/sm90/kernels/score_gradients.cuh"

namespace keel::attention::sm90 {

// Adding dQ to global memory holds a warp up. So its last columns, as many as registers can keep,
// wait until the next tile's first product is running.
template <int kLate>
class LateAdder {
 public:
  template <int kWidth>
  KEEL_DEVICE void add(float4 (*to)[kWarpSize], const Accumulator<kWidth>& sums, int columns) {
    constexpr int kEarly = kWidth - kLate;
    add_chunks(to, sums, min(columns, kEarly));
    late_ = sums.template columns<kLate>(kEarly);
    to_ = to + kEarly / 8;
  }

  KEEL_DEVICE void flush() {
    if (to_ != nullptr) add_chunks(to_, late_, kLate);
    to_ = nullptr;
  }

 private:
  Accumulator<kLate> late_;
  float4 (*to_)[kWarpSize] = nullptr;
};

struct WideWorkspace {
  static constexpr int kReaderWarps = kBackwardWarps;
  static constexpr int kWriterWarps = kBackwardWarps;

  SharedTile<kWarpgroupRows, kBackwardTileQueries> d_scores;
  // A warp's share serves its epilogue between items.
  union Handover {
    Chunks<kBackwardTileQueries> weighed;
    Epilogue<kPanelColumns> epilogues[2];
  } handovers[kWarpsPerGroup];
};

template <class Operands, BackwardTiling kTiling, Features kFeatures, class Program,
          class Pipeline = BackwardPipeline<Operands, kTiling, kFeatures, Program, WideWorkspace>>
struct WideBackward : Pipeline {
  static_assert(Operands::kQkWidth == Operands::kValueWidth, "both sides run the same code");
  static constexpr Registers kRegisters{};

  class Consumer : Pipeline::Reader {
    using Reader = Pipeline::Reader;
    using Reader::arguments_, Reader::shared_, Reader::group, Reader::stage;
    using Element = typename Operands::Element;
    using Gradients = ScoreGradients<Element, Program, kFeatures.drops, kTiling.parts>;
    using Sums = Accumulator<Operands::kQkWidth>;
    using Half = QueryHalf<Operands::kQkWidth>;

    static constexpr int kWeighed = 1;
    static constexpr int kPooled = 2;
    static constexpr int kOwnStep = kTiling.parts - 1;

   public:
    using Reader::Reader;

    KEEL_DEVICE void run() {
      this->for_each_item([&] {
        Sums sums{};
        this->with_keys([&] {
          LateAdder<kTiling.parts == 1 ? 32 : 16> adder;
          this->for_each_tile([&] { differentiate_tile(sums, adder); });
          adder.flush();
        });
        auto& epilogue = handover().epilogues[group()];
        this->store_key_gradient(epilogue, sums, /*is_value=*/!is_key_side());
        epilogue.wait_until_sent();
        between_two_groups(kPooled).sync();  // The handover is free again.
      });
    }

   private:
    KEEL_DEVICE void differentiate_tile(Sums& sums, auto& adder) {
      auto& pooled = shared_.workspace.d_scores;
      typename Gradients::Scores product;
      start_product<Element>(product, held_rows(0), streamed_rows(0));
      adder.flush();
#pragma unroll
      for (int step = 1; step < kTiling.parts; ++step) {
        finish<0>(product);
        this->release_stage(step - 1);
        this->await_stage(step);
        start_adding_product<Element>(product, held_rows(step), streamed_rows(step));
      }
      const Gradients gradients(arguments_, this->notes(), this->statistics(), this->flags_,
                                this->first_key());
      const auto statistic = finish_and_read<0, Program::kUnmodified>(
          product, [&] { return is_key_side() ? gradients.deltas() : gradients.corrections(); });

      typename Gradients::Operand operand;
      if (is_key_side()) {
        between_two_groups(kWeighed).sync();
        operand = gradients.chain(read_chunks<kBackwardTileQueries>(handover().weighed), product,
                                  statistic);
        store_fragment(pooled, this->first_key(), operand);
        fence_async_proxy();
      } else {
        operand = gradients.weigh(product, statistic);
        write_chunks(handover().weighed, product);
        between_two_groups(kWeighed).arrive();
      }
      start_adding_product<Element>(
          sums, operand,
          columns_of(is_key_side() ? shared_.queries[stage()] : shared_.d_outputs[stage()]));
      const bool is_only_visitor = this->is_only_visitor();
      between_two_groups(kPooled).sync();
      finish<0>(sums);  // dQ needs the operand's registers.
      this->release_stage();

      typename Half::Sums d_query;
      start_product<Element>(d_query, columns_of(pooled),
                             Half::keys(this->keys(kOwnStep), group()));
      this->await_turn();
      finish<0>(d_query);
      this->template write_d_query<Half>(this->notes().tile, d_query, group(), is_only_visitor,
                                         adder);
    }

    KEEL_DEVICE auto held_rows(int step) const {
      return rows_of(is_key_side() ? this->values(step) : this->keys(step));
    }
    KEEL_DEVICE auto streamed_rows(int step) const {
      return rows_of(is_key_side() ? shared_.d_outputs[stage(step)] : shared_.queries[stage(step)]);
    }

    KEEL_DEVICE bool is_key_side() const { return group() == 1; }
    KEEL_DEVICE auto& handover() const {
      return shared_.workspace.handovers[this->warp_in_group()];
    }
  };
};

}  // namespace keel::attention::sm90
