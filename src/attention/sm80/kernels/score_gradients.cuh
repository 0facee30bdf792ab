// From a warp's products to the gradients of its scores, element by element, for 16-bit kernels.
#pragma once

#include "attention/cuda/kernels/capture_gradients.cuh"
#include "attention/sm80/kernels/pairs.cuh"

namespace keel::attention::sm80 {

// `StatisticsOf` returns those of the query of element i in a strip.
template <class Element, class Program, bool kDrops, int kStrips, int kColumns, bool kTransposed,
          class StatisticsOf>
class ScoreGradients {
 public:
  using Values = Accumulator<kColumns>;

  KEEL_DEVICE ScoreGradients(const CallArguments& call,
                             const Pairs<Program, kColumns, kTransposed>& pairs,
                             const Values (&products)[kStrips], StatisticsOf statistics_of)
      : call_(call), pairs_(pairs), products_(products), statistics_of_(statistics_of) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) weights_[strip] = products[strip];
    pairs.modify(weights_);
    if constexpr (Program::kUnmodified) subtract_pivots();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (kDrops) survivors_[strip] = pairs.strip(strip).survivors();
    }
  }

  // The weights that the values were summed with, short of dropout's scale.
  KEEL_DEVICE Fragment<kColumns> weigh(int strip) {
    Values weights;
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      const Statistics query = statistics_of_(strip, i);
      weights[i] = recomputed_weight<Program>(weights_[strip][i], call_.scale, query.pivot,
                                              query.correction);
      // Unless captures need it, the product's register is free from here on.
      weights_[strip][i] = Program::kTrainsOnScores ? weights[i] : sloped(strip, i, weights[i]);
    }
    if constexpr (kDrops) drop(weights, survivors_[strip]);
    return narrow<Element>(weights);
  }

  // After `weigh`: the gradient of the unmodified scores, short of `gradient_scale`.
  KEEL_DEVICE Fragment<kColumns> chain(int strip, Values gradients) const {
    if constexpr (kDrops) drop(gradients, survivors_[strip], call_.dropout.rule.scale);
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      gradients[i] = weights_[strip][i] * (gradients[i] - statistics_of_(strip, i).delta);
    }
    if constexpr (kTransposed) {
      if (kTrainsPacked<Program>) hide_invalid(gradients, pairs_.strip(strip).validity(), 0);
      add_capture_gradients(typename Program::TrainedLoads{}, pairs_.strip(strip)[0],
                            products_[strip], call_.scale, gradients);
    }
    if constexpr (Program::kTrainsOnScores) {
#pragma unroll
      for (int i = 0; i < Values::kSize; ++i) gradients[i] = sloped(strip, i, gradients[i]);
    }
    return narrow<Element>(gradients);
  }

 private:
  KEEL_DEVICE void subtract_pivots() {
    int has_pivots = 0;
#pragma unroll
    for (int i = 0; i < (kTransposed ? Values::kSize : 1); i += kStripRows / 2) {
      has_pivots |= statistics_of_(0, i).strip_has_pivots;
    }
    if (has_pivots == 0) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < Values::kSize; ++i) weights_[strip][i] -= statistics_of_(strip, i).pivot;
    }
  }

  // A score of -inf has no gradient, whatever its slope.
  KEEL_DEVICE float sloped(int strip, int i, float value) const {
    if constexpr (Program::kConstantSlope) return value;
    const float slope = Program::slope(pairs_.strip(strip)[i], pairs_.scaled(products_[strip][i]));
    return value == 0 ? 0 : value * slope;
  }

  const CallArguments& call_;
  const Pairs<Program, kColumns, kTransposed>& pairs_;
  const Values (&products_)[kStrips];
  StatisticsOf statistics_of_;
  Values weights_[kStrips];
  u64 survivors_[kStrips];
};

template <class Element, bool kDrops, class Program, int kStrips, int kColumns, bool kTransposed,
          class StatisticsOf>
KEEL_DEVICE auto score_gradients(const CallArguments& call,
                                 const Pairs<Program, kColumns, kTransposed>& pairs,
                                 const Accumulator<kColumns> (&products)[kStrips],
                                 StatisticsOf statistics_of) {
  return ScoreGradients<Element, Program, kDrops, kStrips, kColumns, kTransposed, StatisticsOf>(
      call, pairs, products, statistics_of);
}

}  // namespace keel::attention::sm80
