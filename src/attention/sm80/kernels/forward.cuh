// The forward pass in 16 bits. A block holds queries of one head and sweeps across the keys:
//
//   S = Q K^T     O += P V
//
// A warp owns two strips of 16 queries where its registers allow, so that each square that it loads
// from K or V serves four products.
//
// K and V have one buffer each, which leaves room for a second block on the multiprocessor. V
// arrives under the first product and the next K under the second, and a barrier before each
// product says both that its operand is whole and that the other buffer is free.
#pragma once

#include "attention/cuda/kernels/softmax.cuh"
#include "attention/sm80/kernels/pairs.cuh"
#include "attention/sm80/kernels/tiles.cuh"

namespace keel::attention::sm80 {

template <class Element, Tiling kTiling, Features kFeatures, class Program>
class Forward {
 public:
  KEEL_DEVICE explicit Forward(const ForwardArguments& arguments) : arguments_(arguments) {}

  KEEL_DEVICE void run() {
    Scout scout(operands_.program, route_);
    Tile tile = scout.next();
    if (tile.exists) {
      shared_.queries.start_loading(operands_.query, route_.queries);
      shared_.keys.start_loading(operands_.key, route_.keys_of(tile));
    }
#pragma unroll 1
    while (tile.exists) {
      await_block_copies();
      shared_.values.start_loading(operands_.value, route_.keys_of(tile));
      Scores scores[kStrips]{};
      add_product<Element, kTiling.width>(scores, shared_.queries.rows_as_left(first_row_),
                                          shared_.keys.rows_as_right(0));

      const Tile next = scout.next();
      await_block_copies();
      if (next.exists) shared_.keys.start_loading(operands_.key, route_.keys_of(next));
      Fragment<kTiling.streamed> weights[kStrips];
      weigh(tile, scores, weights);
      add_product<Element, kTiling.streamed>(output_, as_left(weights),
                                             shared_.values.columns_as_right(0));
      tile = next;
    }
    store_output();
  }

 private:
  static constexpr int kStrips = kTiling.held / kTiling.warps / kStripRows;

  using Scores = Accumulator<kTiling.streamed>;
  using Softmax = OnlineSoftmax<Program::kKeepsScore>;

  struct Shared {
    SharedRows<kTiling.held, kTiling> queries;
    SharedRows<kTiling.streamed, kTiling> keys, values;
  };
  static_assert(sizeof(Shared) == half_shared_bytes(Job::kOutput, kTiling));

  // All branches come first, so that the exponentials can run among the next products.
  KEEL_DEVICE void weigh(const Tile& tile, Scores (&scores)[kStrips],
                         Fragment<kTiling.streamed> (&weights)[kStrips]) {
    const Pairs<Program, kTiling.streamed, false> pairs(operands_, tile, first_row_);
    pairs.modify(scores);
    u64 kept[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto rescale = softmax_[strip].observe(scores[strip]);
      if (rescale.needed) output_[strip].scale_rows(rescale.factors[0], rescale.factors[1]);
      if constexpr (kFeatures.drops) kept[strip] = pairs.strip(strip).survivors();
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      softmax_[strip].exponentiate(scores[strip]);
      if constexpr (kFeatures.drops) drop(scores[strip], kept[strip]);
      weights[strip] = narrow<Element>(scores[strip]);
    }
  }

  KEEL_DEVICE void store_output() {
    const float scale = kFeatures.drops ? operands_.dropout.rule.scale : 1;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Softmax& softmax = softmax_[strip];
      const Row first = route_.queries.moved(first_row_ + strip * kStripRows);
      const typename Softmax::Total totals[2] = {softmax.total(0), softmax.total(1)};
      output_[strip].scale_rows(totals[0].reciprocal * scale, totals[1].reciprocal * scale);
      store_strip<Element>(arguments_.output, first, 0, output_[strip]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        store_totals(arguments_, first.moved(Scores::first_row() + 8 * row), totals[row].lse,
                     totals[row].lse_residual,
                     kFeatures.finds_max_scores ? softmax.greatest(row) : 0);
      }
    }
  }

  const ForwardArguments& arguments_;
  const Operands& operands_ = arguments_.operands;
  Shared& shared_ = shared_storage<Shared>();
  const AcrossKeys<Program, kTiling> route_{operands_};
  const int first_row_ = threadIdx.x / kWarpSize * kStrips * kStripRows;
  Accumulator<kTiling.width> output_[kStrips]{};
  Softmax softmax_[2]{Softmax(operands_.scale), Softmax(operands_.scale)};
};

}  // namespace keel::attention::sm80
