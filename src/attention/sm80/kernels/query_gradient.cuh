// dQ in 16 bits without atomic additions, for a backward pass that must repeat bit for bit. A block
// holds queries and their dO, and computes the scores once more as it sweeps across the keys:
//
//   S = Q K^T     dP = dO V^T     dQ += dS K
#pragma once

#include "attention/sm80/kernels/score_gradients.cuh"
#include "attention/sm80/kernels/tiles.cuh"

namespace keel::attention::sm80 {

template <class Element, Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void query_gradient(const BackwardArguments& arguments) {
  static_assert(kTiling.held == kTiling.warps * kStripRows);
  using Scores = Accumulator<kTiling.streamed>;
  using Stage = KeysAndValues<SharedRows<kTiling.streamed, kTiling>>;
  struct Shared {
    SharedRows<kTiling.held, kTiling> queries, d_outputs;
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) == half_shared_bytes(Job::kQueryGradient, kTiling));
  Shared& shared = shared_storage<Shared>();

  const Operands& operands = arguments.operands;
  const AcrossKeys<Program, kTiling> route(operands);
  const int first_row = warp_index() * kStripRows;
  shared.queries.start_loading(operands.query, route.queries);
  shared.d_outputs.start_loading(arguments.d_output, route.queries);
  const Row upper = route.queries.moved(first_row + Scores::first_row());
  const Statistics statistics[2] = {statistics_of(arguments, upper),
                                    statistics_of(arguments, upper.moved(8))};

  Accumulator<kTiling.width> d_query[1]{};
  sweep(
      operands.program, route, shared.stages,
      [&](Stage& stage, const Tile& tile) { stage.start_loading(operands, route.keys_of(tile)); },
      [&](const Stage& stage, const Tile& tile) {
        Scores products[1]{};
        add_product<Element, kTiling.width>(products, shared.queries.rows_as_left(first_row),
                                            stage.keys.rows_as_right(0));
        const Pairs<Program, kTiling.streamed, false> pairs(operands, tile, first_row);
        auto gradients = score_gradients<Element, kFeatures.drops>(
            operands, pairs, products,
            [&](int /*strip*/, int i) { return statistics[Scores::which_row(i)]; });
        gradients.weigh(0);

        Scores d_weights[1]{};
        add_product<Element, kTiling.width>(d_weights, shared.d_outputs.rows_as_left(first_row),
                                            stage.values.rows_as_right(0));
        const Fragment<kTiling.streamed> d_scores[1] = {gradients.chain(0, d_weights[0])};
        add_product<Element, kTiling.streamed>(d_query, as_left(d_scores),
                                               stage.keys.columns_as_right(0));
      });

  d_query[0].scale_rows(arguments.gradient_scale, arguments.gradient_scale);
  store_strip<Element>(arguments.d_query, route.queries.moved(first_row), 0, d_query[0]);
}

}  // namespace keel::attention::sm80
