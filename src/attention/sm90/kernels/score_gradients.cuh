// From a tile's scores to their gradients, element by element. Rows are keys and columns queries.
#pragma once

#include "attention/cuda/kernels/capture_gradients.cuh"
#include "attention/cuda/kernels/dropout.cuh"
#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm90/kernels/work_tile.cuh"
#include "device/wgmma.cuh"

namespace keel::attention::sm90 {

// Waits for all products but the `kLater` last, and calls `read` before or after that.
template <int kLater, bool kReadsEarly>
KEEL_DEVICE auto finish_and_read(auto& product, auto read) {
  if constexpr (!kReadsEarly) finish<kLater>(product);
  const auto values = read();
  if constexpr (kReadsEarly) finish<kLater>(product);
  return values;
}

template <class Element, class Program, bool kDrops, int kParts = 1>
class ScoreGradients {
 public:
  using Scores = Accumulator<kBackwardTileQueries>;
  using Operand = Fragment<kBackwardTileQueries>;

  KEEL_DEVICE ScoreGradients(const BackwardArguments& arguments, const TileNotes<Program>& notes,
                             const TileStatistics& statistics, u32 flags, int first_key)
      : arguments_(arguments),
        notes_(notes),
        statistics_(statistics),
        flags_(flags),
        first_key_(first_key),
        has_pivots_(Program::kUnmodified && warp_uniform(statistics.has_pivots) != 0) {
    if constexpr (kDrops) {
      const auto first = corner();
      survivors_ = kept_by_dropout<kBackwardTileQueries, true>(
          arguments.call.dropout, {first.batch, first.head, first.query, first.key});
    }
    if (kLooksUpBlocks && (flags & Tile::kMasked)) {
      const auto first = corner();
#pragma unroll 1
      for (int i = 0; i < Scores::kSize; ++i) kept_ |= u32{Program::keep(pair(first, i))} << i;
    }
  }

  // One of the Statistics, for each of this thread's queries. Shared memory is slow to answer while
  // the tensor cores read it, so kernels with the registers ask before they wait for a product.
  struct OfQueries {
    float2 pairs[Scores::kSize / 4];

    KEEL_DEVICE float operator[](int i) const {
      return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y;
    }
  };

  KEEL_DEVICE OfQueries corrections() const { return read(statistics_.correction); }
  KEEL_DEVICE OfQueries deltas() const { return read(statistics_.delta); }

  // Returns the weights that the values were summed with, and leaves in `scores` what `chain`
  // needs.
  KEEL_DEVICE Operand weigh(Scores& scores, const OfQueries& corrections) const {
    if (has_pivots_) subtract_pivots(scores);
    const auto first = corner();
    const OfQueries pivots = read(statistics_.pivot);
    Scores weights;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      weights[i] = weight_of(pair(first, i), scores[i], pivots[i], corrections[i]);
      if constexpr (!kSavesScores) scores[i] = sloped(weights[i], pair(first, i), scores[i]);
    }
    if constexpr (kDrops) drop(weights, survivors_);

    // Where the two are equal, rounding last keeps registers free.
    Operand rounded = narrow<Element>(weights);
    for_each_verdict(first, [&](int i, bool kept) {
      if constexpr (!kSavesScores) scores[i] = kept ? scores[i] : 0;
      rounded.pairs[i / 2] &= kept ? ~0U : ~(0xffffU << i % 2 * 16);
    });
    return Program::kConstantSlope && !kSavesScores && !kDrops ? narrow<Element>(scores) : rounded;
  }

  // The gradient of the unmodified scores, short of `gradient_scale`.
  KEEL_DEVICE Operand chain(const Scores& weighed, Scores& d_weights,
                            const OfQueries& deltas) const {
    if constexpr (kDrops) drop(d_weights, survivors_);
    const float scale = kDrops ? arguments_.call.dropout.rule.scale : 1;
    const auto first = corner();
    const OfQueries pivots = read(statistics_.pivot);
    const OfQueries corrections = this->corrections();
    Scores& gradients = d_weights;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const float weight = kSavesScores
                               ? weight_of(pair(first, i), weighed[i], pivots[i], corrections[i])
                               : weighed[i];
      gradients[i] =
          weight * (kDrops ? fmaf(d_weights[i], scale, -deltas[i]) : d_weights[i] - deltas[i]);
    }
    if constexpr (kSavesScores || kTrainsPacked<Program>) {
      for_each_verdict(first, [&](int i, bool kept) { gradients[i] = kept ? gradients[i] : 0; });
    }
    if (kParts == 1 || arguments_.part == 0) {
      add_capture_gradients(typename Program::TrainedLoads{}, first, weighed, arguments_.call.scale,
                            gradients);
    }
    if constexpr (kSavesScores) {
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
  static constexpr bool kSavesScores = Program::kTrainsOnScores;
  // A periodic tile spans many blocks, and has no registers to look up all its pairs' at once.
  static constexpr bool kLooksUpBlocks =
      Program::kBlocks == Blocks::kAnySize && Program::kPeriod > 1;

  KEEL_DEVICE static OfQueries read(const float (&values)[kBackwardTileQueries]) {
    const float* first =
        values + TileStatistics::place_of(Scores::first_column(), Program::kUnmodified);
    OfQueries own;
#pragma unroll
    for (int i = 0; i < Scores::kSize / 4; i += 2) {
      if constexpr (Program::kUnmodified) {
        const float4 four = reinterpret_cast<const float4&>(first[8 * i]);
        own.pairs[i] = make_float2(four.x, four.y);
        own.pairs[i + 1] = make_float2(four.z, four.w);
      } else {
        own.pairs[i] = reinterpret_cast<const float2&>(first[8 * i]);
        own.pairs[i + 1] = reinterpret_cast<const float2&>(first[8 * i + 8]);
      }
    }
    return own;
  }

  KEEL_DEVICE void subtract_pivots(Scores& products) const {
    const OfQueries pivots = read(statistics_.pivot);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) products[i] -= pivots[i];
  }

  KEEL_DEVICE Pair<Program> corner() const {
    return Pair<Program>::at(arguments_.call.program, notes_, Scores::first_column(),
                             first_key_ + Scores::first_row());
  }

  KEEL_DEVICE static Pair<Program> pair(const Pair<Program>& first, int i) {
    return first.moved(Scores::column_offset(i), Scores::row_offset(i));
  }

  KEEL_DEVICE float weight_of(const Pair<Program>& pair, float product, float pivot,
                              float correction) const {
    const float scale = arguments_.call.scale;
    // As in the forward pass, a modified score is rounded before anything is taken off it.
    const float score = Program::kUnmodified ? product : Program::score(pair, product * scale);
    return recomputed_weight<Program>(score, scale, pivot, correction);
  }

  // A score of -inf has no gradient, whatever its slope.
  KEEL_DEVICE float sloped(float value, const Pair<Program>& pair, float product) const {
    return Program::kConstantSlope || value == 0
               ? value
               : value * Program::slope(pair, product * arguments_.call.scale);
  }

  // Calls `visit(i, kept)` for each reason that the tile has to drop pairs.
  template <class Visit>
  KEEL_DEVICE void for_each_verdict(const Pair<Program>& first, Visit visit) const {
    if (flags_ & Tile::kMasked) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        visit(i, kLooksUpBlocks ? (kept_ >> i & 1) != 0 : Program::keep(pair(first, i)));
      }
    }
    if (flags_ & Tile::kClipped) {
      const auto valid = first.template validity<true>();
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) visit(i, valid[i]);
    }
  }

  const BackwardArguments& arguments_;
  const TileNotes<Program>& notes_;
  const TileStatistics& statistics_;
  u32 flags_;
  int first_key_;
  bool has_pivots_;
  u32 survivors_ = 0;
  u32 kept_ = 0;  // By the mask, with `kLooksUpBlocks`.
};

}  // namespace keel::attention::sm90
