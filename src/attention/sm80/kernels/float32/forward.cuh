// The forward pass in float32. A block holds queries of one head and sweeps across the keys. Each
// warp owns 16 queries:
//
//   S = Q K^T     O += P V
#pragma once

#include "attention/sm80/kernels/float32/products.cuh"
#include "attention/sm80/kernels/pairs.cuh"

namespace keel::attention::sm80::float32 {

// The softmax of one row over tiles that arrive one at a time. Unlike OnlineSoftmax, it loses
// nothing that float32 results would show, however long the row.
class RowSoftmax {
 public:
  // Turns the row's scores into weights. Returns what sums over earlier tiles must be scaled by.
  template <int kColumns>
  KEEL_DEVICE float weigh(Accumulator<kColumns>& scores, int row) {
    const float before = peak_;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (scores.which_row(i) == row) peak_ = op::max(peak_, scores[i]);
    }
    peak_ = reduce_lanes<4>(peak_, [](float a, float b) { return op::max(a, b); });

    const float shift = peak_ == -kInfinity ? 0 : peak_;  // Or it would be -inf - -inf.
    float sum = 0;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (scores.which_row(i) != row) continue;
      scores[i] = expf(__fsub_rn(scores[i], shift));
      sum += scores[i];
    }
    const float factor = expf(before - shift);
    sum_ = sum_ * factor + sum;
    return factor;
  }

  struct Total {
    float reciprocal;
    float lse;
    float lse_residual;
    float peak;
  };

  KEEL_DEVICE Total total() const {
    const double sum = sum_lanes<4>(sum_);
    if (sum == 0) return {0, -kInfinity, 0, -kInfinity};
    const double log_sum = log(sum);
    const float lse = peak_ + log_sum;
    return {1 / float(sum), lse, float(double{peak_} - lse + log_sum), peak_};
  }

 private:
  float peak_ = -kInfinity;
  double sum_ = 0;  // Of this thread's columns only.
};

template <class Operands, Tiling kTiling, Features kFeatures, class Program>
KEEL_DEVICE void forward(const ForwardArguments& arguments, u32 item) {
  using Stage = KeysAndValues<SharedRows, kTiling.streamed, Operands, kTiling>;
  struct Shared {
    SharedRows<kTiling.held, Operands::kQkWidth, kTiling> queries;  // The output leaves through it.
    Stage stages[kTiling.stages];
  };
  static_assert(Operands::kValueWidth <= Operands::kQkWidth);
  static_assert(sizeof(Shared) == float32_shared_bytes(Job::kOutput, kTiling, Operands::kQkWidth,
                                                       Operands::kValueWidth));
  Shared& shared = shared_storage<Shared>();

  const InputMatrices& inputs = arguments.inputs;
  const CallArguments& call = arguments.call;
  const KeySweep<Program, kTiling> sweep(call, item);
  if (!sweep.exists) return;
  const Rows queries = queries_at(sweep, sweep.origin);
  const int first_row = warp_index() * kStripRows;
  WeightedSums<Operands::kValueWidth> output;
  RowSoftmax softmax[2];

  shared.queries.start_loading(inputs.query, queries);
  visit_tiles(
      call.program, sweep, shared.stages,
      [&](Stage& stage, const Tile& tile) {
        const SequenceArguments& sequences = call.program.sequences;
        start_loading_cache<Operands>(stage.keys, inputs.key, sequences.key_scales, call, sweep,
                                      tile.corner);
        start_loading_cache<Operands>(stage.values, inputs.value, sequences.value_scales, call,
                                      sweep, tile.corner);
      },
      [&](const Stage& stage, const Tile& tile) {
        const Pairs<Program, kTiling.streamed, false> pairs(call, sweep.sequence, tile, first_row);
        Accumulator<kTiling.streamed> scores[1] = {
            dot_rows<false>(shared.queries, first_row, stage.keys, inputs.key.columns)};
        pairs.modify(scores);
        auto& weights = scores[0];
        output.sums().scale_rows(softmax[0].weigh(weights, 0), softmax[1].weigh(weights, 1));
        if constexpr (kFeatures.drops) drop(weights, pairs.survivors(), call.dropout.rule.scale);
        output.add(weights, stage.values, inputs.value.columns);
      });

  const float one = poisoned<Program::kPacked>(1, sweep.sequence);
  const RowSoftmax::Total totals[2] = {softmax[0].total(), softmax[1].total()};
  output.sums().scale_rows(totals[0].reciprocal * one, totals[1].reciprocal * one);
  output.write(shared.queries, first_row);
  __syncthreads();
  shared.queries.store(arguments.output, queries);

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    store_totals<true>(arguments.totals, call.program,
                       queries.moved(first_row + lane_index() / 4 + 8 * row), totals[row].lse * one,
                       totals[row].lse_residual, totals[row].peak);
  }
}

}  // namespace keel::attention::sm80::float32
