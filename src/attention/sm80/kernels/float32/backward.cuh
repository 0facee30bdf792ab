// The backward pass in float32. After `prepare`, two kernels each recompute the scores:
//
//   query_gradient   holds Q and dO   S = Q K^T     dP = dO V^T     dQ += dS K
//   key_gradient     holds K and V    S^T = K Q^T   dP^T = V dO^T   dK += dS^T Q   dV += P^T dO
//
// Each element of dQ, dK and dV is summed by one thread, in a fixed order, so it never varies.
#pragma once

#include "attention/cuda/kernels/capture_gradients.cuh"
#include "attention/sm80/kernels/float32/products.cuh"
#include "attention/sm80/kernels/pairs.cuh"

namespace keel::attention::sm80::float32 {

// A warp for each query writes its Statistics.
KEEL_DEVICE void prepare(const BackwardArguments& arguments) {
  const ProgramArguments& program = arguments.operands.program;
  const i64 count = i64{program.batch * program.heads} * program.queries;
  for_each_in_warps<kSupportThreads>(count, [&](i64 i) {
    const int slice = i / program.queries;
    const Row query{slice / program.heads, slice % program.heads,
                    int(i - i64{slice} * program.queries)};
    const StridedTensor& output = arguments.output.tensor;
    const StridedTensor& d_output = arguments.d_output.tensor;
    double delta = 0;
#pragma unroll 2
    for (int column = lane_index(); column < arguments.output.columns; column += kWarpSize) {
      delta += double{start_of<float>(output, query)[column * output.strides[3]]} *
               start_of<float>(d_output, query)[column * d_output.strides[3]];
    }
    delta = sum_lanes<kWarpSize>(delta);
    if (arguments.d_lse.data != nullptr) delta -= *start_of<float>(arguments.d_lse, query);
    if (lane_index() != 0) return;
    const float lse = arguments.lse[i];
    arguments.statistics[i] = lse == -kInfinity
                                  ? Statistics{kInfinity, 0, 0}
                                  : Statistics{lse, expf(-arguments.lse_residual[i]), float(delta)};
  });
}

// What a thread's pairs add to the gradients.
template <int kColumns>
struct Terms {
  Accumulator<kColumns> weights;     // After dropout.
  Accumulator<kColumns> d_modified;  // The gradient of the modified scores.
  Accumulator<kColumns> d_scores;    // The gradient of the scores that the program was given.
};

// `statistics_of(i)` are those of the query of element i.
template <bool kDrops, class Program, int kColumns, bool kTransposed, class StatisticsOf>
KEEL_DEVICE Terms<kColumns> differentiate(const Pairs<Program, kColumns, kTransposed>& pairs,
                                          const Accumulator<kColumns>& products,
                                          Accumulator<kColumns> d_weights, float dropout_scale,
                                          StatisticsOf statistics_of) {
  Accumulator<kColumns> scores[1] = {products};
  pairs.modify(scores);
  auto& weights = scores[0];
#pragma unroll
  for (int i = 0; i < weights.kSize; ++i) {
    const Statistics query = statistics_of(i);
    weights[i] = expf(__fsub_rn(weights[i], query.lse)) * query.correction;
  }
  Terms<kColumns> terms{weights};
  if constexpr (kDrops) {
    const u64 kept = pairs.survivors();
    drop(terms.weights, kept, dropout_scale);
    drop(d_weights, kept, dropout_scale);
  }
#pragma unroll
  for (int i = 0; i < weights.kSize; ++i) {
    const float d_modified = weights[i] * (d_weights[i] - statistics_of(i).delta);
    const float slope = Program::slope(pairs[i], pairs.scaled(products[i]));
    // A score of -inf has no gradient, whatever its slope.
    terms.d_modified[i] = weights[i] == 0 ? 0 : d_modified;
    terms.d_scores[i] = weights[i] == 0 ? 0 : d_modified * slope;
  }
  return terms;
}

template <Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void query_gradient(const BackwardArguments& arguments) {
  using Stage = KeysAndValues<SharedRows<kTiling.streamed, kTiling>>;
  struct Shared {
    SharedRows<kTiling.held, kTiling> queries;  // dQ leaves through it.
    SharedRows<kTiling.held, kTiling> d_outputs;
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) == float32_shared_bytes(Job::kQueryGradient, kTiling));
  Shared& shared = shared_storage<Shared>();

  const Operands& operands = arguments.operands;
  const AcrossKeys<Program, kTiling> route(operands);
  const int first_row = warp_index() * kStripRows;
  shared.queries.start_loading(operands.query, route.queries);
  shared.d_outputs.start_loading(arguments.d_output, route.queries);

  const Row upper = route.queries.moved(first_row + lane_index() / 4);
  const Statistics statistics[2] = {statistics_of(arguments, upper),
                                    statistics_of(arguments, upper.moved(8))};

  WeightedSums<kTiling.width> d_query;
  sweep(
      operands.program, route, shared.stages,
      [&](Stage& stage, const Tile& tile) { stage.start_loading(operands, route.keys_of(tile)); },
      [&](const Stage& stage, const Tile& tile) {
        const Pairs<Program, kTiling.streamed, false> pairs(operands, tile, first_row);
        const auto products =
            dot_rows<false>(shared.queries, first_row, stage.keys, operands.key.columns);
        const auto d_weights =
            dot_rows<false>(shared.d_outputs, first_row, stage.values, operands.value.columns);
        const auto terms = differentiate<kFeatures.drops>(
            pairs, products, d_weights, operands.dropout.rule.scale,
            [&](int i) { return statistics[products.which_row(i)]; });
        d_query.add(terms.d_scores, stage.keys, operands.key.columns);
      });

  d_query.scale_rows(operands.scale, operands.scale);
  d_query.write(shared.queries, first_row);
  __syncthreads();
  shared.queries.store(arguments.d_query, route.queries);
}

template <Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void key_gradient(const BackwardArguments& arguments) {
  // So many warps share a strip, each summing a part of the columns.
  constexpr int kParts = kTiling.warps * kStripRows / kTiling.held;
  constexpr int kColumns = kTiling.width / kParts;
  using Stage = QueriesAndGradients<SharedRows, kTiling>;
  struct Shared {
    KeysAndValues<SharedRows<kTiling.held, kTiling>> held;  // dK and dV leave through it.
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) == float32_shared_bytes(Job::kKeyGradient, kTiling));
  Shared& shared = shared_storage<Shared>();

  const Operands& operands = arguments.operands;
  const AcrossQueries<Program, kTiling> route(operands);
  const int first_row = u32(warp_index()) / kParts * kStripRows;
  const int part = u32(warp_index()) % kParts;
  WeightedSums<kColumns> d_key(part * kColumns);
  WeightedSums<kColumns> d_value(part * kColumns);

  shared.held.start_loading(operands, route.keys);
  sweep(
      operands.program, route, shared.stages,
      [&](Stage& stage, const Tile& tile) { stage.start_loading(arguments, queries_of(tile)); },
      [&](const Stage& stage, const Tile& tile) {
        const Pairs<Program, kTiling.streamed, true> pairs(operands, tile, first_row);
        const auto products =
            dot_rows<true>(shared.held.keys, first_row, stage.queries, operands.key.columns);
        const auto d_weights =
            dot_rows<true>(shared.held.values, first_row, stage.d_outputs, operands.value.columns);
        const auto terms = differentiate<kFeatures.drops>(
            pairs, products, d_weights, operands.dropout.rule.scale, [&](int i) {
              return stage.statistics[products.first_column() + products.column_offset(i)];
            });
        if (part == 0) {
          add_capture_gradients(typename Program::TrainedLoads{}, pairs[0], products,
                                operands.scale, terms.d_modified);
        }
        d_value.add(terms.weights, stage.d_outputs, operands.value.columns);
        d_key.add(terms.d_scores, stage.queries, operands.key.columns);
      });

  d_key.scale_rows(operands.scale, operands.scale);
  d_key.write(shared.held.keys, first_row);
  d_value.write(shared.held.values, first_row);
  __syncthreads();
  shared.held.keys.store(arguments.d_key, route.keys);
  shared.held.values.store(arguments.d_value, route.keys);
}

}  // namespace keel::attention::sm80::float32
