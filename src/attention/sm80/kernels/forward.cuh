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

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
class Forward {
 public:
  KEEL_DEVICE Forward(const ForwardArguments& arguments, u32 item)
      : arguments_(arguments), sweep_(call_, item) {}

  KEEL_DEVICE void run() {
    if (!sweep_.exists) return;
    TileSearch search(call_.program, sweep_);
    Tile tile = search.next();
    if (tile.is(Tile::kExists)) {
      shared_.queries.start_loading(inputs_.query, queries_at(sweep_, sweep_.origin));
    }
    // The search crosses empty stretches only here, where no scores hold registers.
#pragma unroll 1
    for (; tile.is(Tile::kExists); tile = search.next()) {
      start_loading_keys(tile);
#pragma unroll 1
      do {
        tile = attend(tile, search);
      } while (tile.is(Tile::kExists));
    }
    store_output();
  }

 private:
  static constexpr int kStrips = kTiling.held / kTiling.warps / kStripRows;
  static constexpr int kWidth = Operands::kValueWidth;

  using Element = typename Operands::Element;
  using Scores = Accumulator<kTiling.streamed>;
  using Softmax = OnlineSoftmax<Program::kUnmodified>;

  struct Shared {
    SharedRows<kTiling.held, Operands::kQkWidth, kTiling> queries;
    SharedRows<kTiling.streamed, Operands::kQkWidth, kTiling> keys;
    SharedRows<kTiling.streamed, kWidth, kTiling> values;
  };
  static_assert(sizeof(Shared) ==
                half_shared_bytes(Job::kOutput, kTiling, Operands::kQkWidth, kWidth));

  KEEL_DEVICE void start_loading_keys(const Tile& tile) {
    start_loading_cache<Operands>(shared_.keys, inputs_.key, call_.program.sequences.key_scales,
                                  call_, sweep_, tile.corner);
  }

  KEEL_DEVICE Tile attend(const Tile& tile, auto& search) {
    await_block_copies();
    start_loading_cache<Operands>(shared_.values, inputs_.value,
                                  call_.program.sequences.value_scales, call_, sweep_, tile.corner);
    Scores scores[kStrips]{};
    add_product<Element, Operands::kQkWidth>(scores, shared_.queries.rows_as_left(first_row_),
                                             shared_.keys.rows_as_right(0));

    const Tile next = search.next_nearby();
    await_block_copies();
    if (next.is(Tile::kExists)) start_loading_keys(next);
    Fragment<kTiling.streamed> weights[kStrips];
    weigh(tile, scores, weights);
    add_product<Element, kTiling.streamed>(output_, as_left(weights),
                                           shared_.values.template columns_as_right<kWidth>(0));
    return next;
  }

  // All branches come first, so that the exponentials can run among the next products.
  KEEL_DEVICE void weigh(const Tile& tile, Scores (&scores)[kStrips],
                         Fragment<kTiling.streamed> (&weights)[kStrips]) {
    const Pairs<Program, kTiling.streamed, false> pairs(call_, sweep_.sequence, tile, first_row_);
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
      softmax_[strip].add(softmax_[strip].exponentiate(scores[strip]));
      if constexpr (kFeatures.drops) drop(scores[strip], kept[strip]);
      weights[strip] = narrow<Element>(scores[strip]);
    }
  }

  KEEL_DEVICE void store_output() {
    const float one = poisoned<Program::kPacked>(1, sweep_.sequence);
    const float scale = kFeatures.drops ? call_.dropout.rule.scale * one : one;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Softmax& softmax = softmax_[strip];
      const Rows rows = queries_at(sweep_, sweep_.origin).moved(first_row_ + strip * kStripRows);
      const typename Softmax::Total totals[2] = {softmax.total(0), softmax.total(1)};
      output_[strip].scale_rows(totals[0].reciprocal * scale, totals[1].reciprocal * scale);
      store_strip<Element>(arguments_.output, rows, 0, output_[strip]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        store_totals<kFeatures.finds_max_scores>(
            arguments_.totals, call_.program, rows.moved(Scores::first_row() + 8 * row),
            totals[row].lse * one, totals[row].lse_residual,
            kFeatures.finds_max_scores ? softmax.greatest(row) : 0);
      }
    }
  }

  const ForwardArguments& arguments_;
  const InputMatrices& inputs_ = arguments_.inputs;
  const CallArguments& call_ = arguments_.call;
  Shared& shared_ = shared_storage<Shared>();
  const KeySweep<Program, kTiling> sweep_;
  const int first_row_ = threadIdx.x / kWarpSize * kStrips * kStripRows;
  Accumulator<kWidth> output_[kStrips]{};
  Softmax softmax_[2]{Softmax(call_.scale), Softmax(call_.scale)};
};

}  // namespace keel::attention::sm80
