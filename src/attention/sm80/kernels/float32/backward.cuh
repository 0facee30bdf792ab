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

// Writes the Statistics. A warp takes the queries of its strip one at a time.
template <bool kPacked>
KEEL_DEVICE void prepare(const BackwardArguments& arguments, u32 item) {
  const Saved& saved = arguments.saved;
  const StridedTensor& output = saved.output.tensor;
  const StridedTensor& d_output = saved.d_output.tensor;
  const SupportStrip<kPacked> strip(arguments.call, item);
#pragma unroll 2
  for (int row = 0; row < min(strip.rows.count, kStripRows); ++row) {
    const Rows query = strip.rows.moved(row);
    double delta = 0;
#pragma unroll 2
    for (int column = lane_index(); column < saved.output.columns; column += kWarpSize) {
      delta += double{start_of<float>(output, query)[column * output.strides[3]]} *
               start_of<float>(d_output, query)[column * d_output.strides[3]];
    }
    delta = sum_lanes<kWarpSize>(delta);
    if (saved.d_lse.data != nullptr) delta -= *start_of<float>(saved.d_lse, query);
    if (lane_index() != 0) continue;
    const i64 i = index_of(arguments.call.program, query);
    const float lse = saved.lse[i];
    arguments.statistics[i] = lse == -kInfinity
                                  ? Statistics{kInfinity, 0, 0}
                                  : Statistics{lse, expf(-saved.lse_residual[i]), float(delta)};
  }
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
    weights[i] = expf(__fsub_rn(weights[i], query.pivot)) * query.correction;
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
  if (kTrainsPacked<Program>) hide_invalid(terms.d_modified, pairs.validity(), 0);
  return terms;
}

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void query_gradient(const BackwardArguments& arguments, u32 item) {
  constexpr int kWidth = Operands::kQkWidth;
  using Stage = KeysAndValues<SharedRows, kTiling.streamed, Operands, kTiling>;
  struct Shared {
    SharedRows<kTiling.held, kWidth, kTiling> queries;  // dQ leaves through it.
    SharedRows<kTiling.held, kWidth, kTiling> d_outputs;
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) ==
                float32_shared_bytes(Job::kQueryGradient, kTiling, kWidth, kWidth));
  Shared& shared = shared_storage<Shared>();

  const InputMatrices& inputs = arguments.inputs;
  const CallArguments& call = arguments.call;
  const KeySweep<Program, kTiling> sweep(call, item);
  if (!sweep.exists) return;
  const Rows queries = queries_at(sweep, sweep.origin);
  const Share<kWidth, kTiling> share;
  shared.queries.start_loading(inputs.query, queries);
  shared.d_outputs.start_loading(arguments.saved.d_output, queries);

  const Rows upper = queries.moved(share.first_row + lane_index() / 4);
  const Statistics statistics[2] = {statistics_of(arguments, upper),
                                    statistics_of(arguments, upper.moved(8))};

  WeightedSums<share.kColumns> d_query(share.first_column);
  visit_tiles(
      call.program, sweep, shared.stages,
      [&](Stage& stage, const Tile& tile) {
        stage.start_loading(inputs, keys_at(call, sweep, tile.corner));
      },
      [&](const Stage& stage, const Tile& tile) {
        const Pairs<Program, kTiling.streamed, false> pairs(call, sweep.sequence, tile,
                                                            share.first_row);
        const auto products =
            dot_rows<false>(shared.queries, share.first_row, stage.keys, inputs.key.columns);
        const auto d_weights =
            dot_rows<false>(shared.d_outputs, share.first_row, stage.values, inputs.value.columns);
        const auto terms = differentiate<kFeatures.drops>(
            pairs, products, d_weights, call.dropout.rule.scale,
            [&](int i) { return statistics[products.which_row(i)]; });
        d_query.add(terms.d_scores, stage.keys, inputs.key.columns);
      });

  const float scale = poisoned<Program::kPacked>(call.scale, sweep.sequence);
  d_query.sums().scale_rows(scale, scale);
  d_query.write(shared.queries, share.first_row);
  __syncthreads();
  shared.queries.store(arguments.d_query, queries);
}

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void key_gradient(const BackwardArguments& arguments, u32 item) {
  constexpr int kWidth = Operands::kQkWidth;
  using Stage = QueriesAndGradients<SharedRows, Operands, kTiling>;
  struct Shared {
    KeysAndValues<SharedRows, kTiling.held, Operands, kTiling> held;  // dK and dV leave through it.
    Stage stages[kTiling.stages];
  };
  static_assert(sizeof(Shared) == float32_shared_bytes(Job::kKeyGradient, kTiling, kWidth, kWidth));
  Shared& shared = shared_storage<Shared>();

  const InputMatrices& inputs = arguments.inputs;
  const CallArguments& call = arguments.call;
  const QuerySweep<Program, kTiling> sweep(call, item);
  if (!sweep.exists) return;
  const Share<kWidth, kTiling> share;
  WeightedSums<share.kColumns> d_key(share.first_column);
  WeightedSums<share.kColumns> d_value(share.first_column);

  shared.held.start_loading(inputs, keys_at(call, sweep, sweep.origin));
  visit_tiles(
      call.program, sweep, shared.stages,
      [&](Stage& stage, const Tile& tile) {
        stage.start_loading(arguments, queries_at(sweep, tile.corner));
      },
      [&](const Stage& stage, const Tile& tile) {
        const Pairs<Program, kTiling.streamed, true> pairs(call, sweep.sequence, tile,
                                                           share.first_row);
        const auto products =
            dot_rows<true>(shared.held.keys, share.first_row, stage.queries, inputs.key.columns);
        const auto d_weights = dot_rows<true>(shared.held.values, share.first_row, stage.d_outputs,
                                              inputs.value.columns);
        const auto terms = differentiate<kFeatures.drops>(
            pairs, products, d_weights, call.dropout.rule.scale, [&](int i) {
              return stage.statistics[products.first_column() + products.column_offset(i)];
            });
        if (share.first_column == 0) {
          add_capture_gradients(typename Program::TrainedLoads{}, pairs[0], products, call.scale,
                                terms.d_modified);
        }
        d_value.add(terms.weights, stage.d_outputs, inputs.value.columns);
        d_key.add(terms.d_scores, stage.queries, inputs.key.columns);
      });

  const int key = sweep.origin.key + share.first_row;
  scale_key_gradient<Program::kPacked>(d_key.sums(), call.scale, sweep.sequence, key);
  scale_key_gradient<Program::kPacked>(d_value.sums(), 1, sweep.sequence, key);
  d_key.write(shared.held.keys, share.first_row);
  d_value.write(shared.held.values, share.first_row);
  __syncthreads();
  const Rows slots = key_slots<Program::kPacked>(sweep.sequence, sweep.key_head, sweep.origin.key);
  shared.held.keys.store(arguments.d_key, slots);
  shared.held.values.store(arguments.d_value, slots);
}

}  // namespace keel::attention::sm80::float32
