// From a tile's scores to their gradients, element by element. Rows are keys and columns queries.
#pragma once

#include "attention/cuda/kernels/capture_gradients.cuh"
#include "attention/cuda/kernels/dropout.cuh"
#include "attention/sm90/kernels/notes.cuh"

namespace keel::attention::sm90 {

template <class Element, class Program, bool kDrops>
class ScoreGradients {
 public:
  using Scores = Accumulator<kBackwardTileQueries>;
  using Operand = Fragment<kBackwardTileQueries>;

  KEEL_DEVICE ScoreGradients(const BackwardArguments& arguments, const TileNotes<Program>& notes,
                             const QueryStatistics& statistics, u32 flags, int first_key)
      : arguments_(arguments),
        notes_(notes),
        statistics_(statistics),
        flags_(flags),
        first_key_(first_key) {
    if constexpr (kDrops) {
      const auto first = corner();
      survivors_ = kept_by_dropout<kBackwardTileQueries, true>(
          arguments.dropout, {first.batch, first.head, first.query, first.key});
    }
  }

  // Returns the weights that the values were summed with, and leaves in `scores` what `chain`
  // needs.
  KEEL_DEVICE Operand weigh(Scores& scores) const {
    const auto first = corner();
    Scores weights;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      weights[i] = weight_of(pair(first, i), scores[i]);
      if constexpr (!kKeepsScores) scores[i] = sloped(weights[i], pair(first, i), scores[i]);
    }
    if constexpr (kDrops) drop(weights, survivors_);

    // Where the two are equal, rounding last keeps registers free.
    Operand rounded = narrow<Element>(weights);
    for_each_verdict(first, [&](int i, bool kept) {
      if constexpr (!kKeepsScores) scores[i] = kept ? scores[i] : 0;
      rounded.pairs[i / 2] &= kept ? ~0U : ~(0xffffU << i % 2 * 16);
    });
    return Program::kConstantSlope && !kKeepsScores && !kDrops ? narrow<Element>(scores) : rounded;
  }

  // The gradient of the unmodified scores, short of `gradient_scale`.
  KEEL_DEVICE Operand chain(const Scores& weighed, Scores& d_weights) const {
    if constexpr (kDrops) drop(d_weights, survivors_, arguments_.dropout.rule.scale);
    const auto first = corner();
    const float* delta = statistics_.delta + Scores::first_column();
    Scores& gradients = d_weights;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const float weight = kKeepsScores ? weight_of(pair(first, i), weighed[i]) : weighed[i];
      gradients[i] = weight * (d_weights[i] - delta[Scores::column_offset(i)]);
    }
    if constexpr (kKeepsScores) {
      for_each_verdict(first, [&](int i, bool kept) { gradients[i] = kept ? gradients[i] : 0; });
    }
    add_capture_gradients(typename Program::TrainedLoads{}, first, weighed, arguments_.scale,
                          gradients);
    if constexpr (kKeepsScores) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        gradients[i] = sloped(gradients[i], pair(first, i), weighed[i]);
      }
    }
    return narrow<Element>(gradients);
  }

 private:
  // Usually `weigh` leaves each weight times the program's slope. Captures may need the two apart,
  // and there are registers for just one matrix, so then it leaves the scores.
  static constexpr bool kKeepsScores = Program::kTrainsOnScores;
  // A periodic tile spans many blocks, and has no registers to look up all its pairs' at once.
  static constexpr bool kLooksUpBlocks =
      Program::kBlocks == Blocks::kAnySize && Program::kPeriod > 1;

  KEEL_DEVICE Pair<Program> corner() const {
    return Pair<Program>::at(arguments_.program, notes_, Scores::first_column(),
                             first_key_ + Scores::first_row());
  }

  KEEL_DEVICE static Pair<Program> pair(const Pair<Program>& first, int i) {
    return first.moved(Scores::column_offset(i), Scores::row_offset(i));
  }

  KEEL_DEVICE float weight_of(const Pair<Program>& pair, float product) const {
    const int query = pair.query_in_tile;
    if constexpr (Program::kKeepsScore) {
      return fast_exp2(fmaf(product, arguments_.scale * kLog2E, -statistics_.lse_base2[query]));
    }
    // As in the forward pass, the score is rounded before anything is taken off it.
    const float score = Program::score(pair, product * arguments_.scale);
    return fast_exp2(
        fmaf(__fsub_rn(score, statistics_.lse[query]), kLog2E, -statistics_.residual_base2[query]));
  }

  // A score of -inf has no gradient, whatever its slope.
  KEEL_DEVICE float sloped(float value, const Pair<Program>& pair, float product) const {
    return Program::kConstantSlope || value == 0
               ? value
               : value * Program::slope(pair, product * arguments_.scale);
  }

  // Calls `visit(i, kept)` for each reason that the tile has to drop pairs.
  template <class Visit>
  KEEL_DEVICE void for_each_verdict(const Pair<Program>& first, Visit visit) const {
    if (flags_ & Ticket::kMasked) {
      u32 kept = 0;
      if constexpr (kLooksUpBlocks) {
#pragma unroll 1
        for (int i = 0; i < Scores::kSize; ++i) kept |= u32{Program::keep(pair(first, i))} << i;
      }
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        visit(i, kLooksUpBlocks ? (kept >> i & 1) != 0 : Program::keep(pair(first, i)));
      }
    }
    if (flags_ & Ticket::kRagged) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) visit(i, pair(first, i).exists());
    }
  }

  const BackwardArguments& arguments_;
  const TileNotes<Program>& notes_;
  const QueryStatistics& statistics_;
  u32 flags_;
  int first_key_;
  u32 survivors_ = 0;
};

}  // namespace keel::attention::sm90
