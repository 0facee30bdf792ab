// dQ in 16 bits without atomic additions, for a deterministic backward pass. A block holds queries
// and their dO, and computes the scores once more as it sweeps across the keys:
//
//   S = Q K^T     dP = dO V^T     dQ += dS K
#pragma once

#include "attention/sm80/kernels/score_gradients.cuh"
#include "attention/sm80/kernels/tiles.cuh"

namespace keel::attention::sm80 {

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void query_gradient(const BackwardArguments& arguments, u32 item) {
  constexpr int kWidth = Operands::kQkWidth;
  constexpr int kColumns = Share<kWidth, kTiling>::kColumns;
  using Element = typename Operands::Element;
  using Scores = Accumulator<kTiling.streamed>;
  using Stage = KeysAndValues<SharedRows, kTiling.streamed, Operands, kTiling>;
  struct Shared {
    SharedRows<kTiling.held, kWidth, kTiling> queries;
    SharedRows<kTiling.held, Operands::kValueWidth, kTiling> d_outputs;
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) ==
                half_shared_bytes(Job::kQueryGradient, kTiling, kWidth, Operands::kValueWidth));
  Shared& shared = shared_storage<Shared>();

  const CallArguments& call = arguments.call;
  const KeySweep<Program, kTiling> sweep(call, item);
  if (!sweep.exists) return;
  const Rows queries = queries_at(sweep, sweep.origin);
  const Share<kWidth, kTiling> share;
  shared.queries.start_loading(arguments.inputs.query, queries);
  shared.d_outputs.start_loading(arguments.saved.d_output, queries);
  const Rows upper = queries.moved(share.first_row + Scores::first_row());
  const Statistics statistics[2] = {statistics_of(arguments, upper),
                                    statistics_of(arguments, upper.moved(8))};

  Accumulator<kColumns> d_query[1]{};
  visit_tiles(
      call.program, sweep, shared.stages,
      [&](Stage& stage, const Tile& tile) {
        stage.start_loading(arguments.inputs, keys_at(call, sweep, tile.corner));
      },
      [&](const Stage& stage, const Tile& tile) {
        Scores products[1]{};
        add_product<Element, kWidth>(products, shared.queries.rows_as_left(share.first_row),
                                     stage.keys.rows_as_right(0));
        const Pairs<Program, kTiling.streamed, false> pairs(call, sweep.sequence, tile,
                                                            share.first_row);
        auto gradients = score_gradients<Element, kFeatures.drops>(
            call, pairs, products,
            [&](int /*strip*/, int i) { return statistics[Scores::which_row(i)]; });
        gradients.weigh(0);

        Scores d_weights[1]{};
        add_product<Element, Operands::kValueWidth>(d_weights,
                                                    shared.d_outputs.rows_as_left(share.first_row),
                                                    stage.values.rows_as_right(0));
        const Fragment<kTiling.streamed> d_scores[1] = {gradients.chain(0, d_weights[0])};
        add_product<Element, kTiling.streamed>(
            d_query, as_left(d_scores),
            stage.keys.template columns_as_right<kColumns>(share.first_column));
      });

  const float scale = poisoned<Program::kPacked>(arguments.gradient_scale, sweep.sequence);
  d_query[0].scale_rows(scale, scale);
  store_strip<Element>(arguments.d_query, queries.moved(share.first_row), share.first_column,
                       d_query[0]);
}

}  // namespace keel::attention::sm80
