// The softmax over a tile's keys, and its derivative. Each lane is a query.
#if defined(KEEL_ATTENTION_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ATTENTION_SOFTMAX_INL_H
#undef KEEL_ATTENTION_SOFTMAX_INL_H
#else
#define KEEL_ATTENTION_SOFTMAX_INL_H
#endif

#include "attention/cpu/kernels.h"
#include "attention/cpu/vector/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

// A query with no key left has a maximum of -inf. Subtracting that from its scores would give NaN.
HWY_INLINE Floats finite_shift(Floats max) {
  return hn::IfThenZeroElse(hn::Eq(max, splat(kMinusInfinity)), max);
}

HWY_INLINE bool any_nonzero(Floats values) {
  return !hn::AllTrue(kFloats, hn::Eq(values, splat(0)));
}

HWY_INLINE Floats column_max(Operand scores, int rows, int column) {
  // Two chains hide the latency of each other.
  Floats even = load(scores.at<float>(rows - 1, column));
  Floats odd = even;
  for (int row = 0; row + 1 < rows; row += 2) {
    even = hn::Max(even, load(scores.at<float>(row, column)));
    odd = hn::Max(odd, load(scores.at<float>(row + 1, column)));
  }
  return hn::Max(even, odd);
}

inline void mask_scores(const Tile& tile, Operand keep, Operand scores, float* masked) {
  const int rows = tile.keys;
  for (int column = 0; column < tile.queries; column += kLanes) {
    for (int row = 0; row < rows; ++row) {
      const auto dropped = hn::Eq(hn::LoadU(kInts, keep.at<int32_t>(row, column)), hn::Zero(kInts));
      store(hn::IfThenElse(hn::RebindMask(kFloats, dropped), splat(kMinusInfinity),
                           load(scores.at<float>(row, column))),
            masked + row * kTile + column);
    }
  }
}

inline bool advance_softmax(const Tile& tile, Operand scores, RunningSoftmax& softmax,
                            float* weights) {
  const int rows = tile.keys;
  bool any_weight = false;
  for (int column = 0; column < tile.queries; column += kLanes) {
    const Floats old_max = load(&softmax.max[column]);
    const Floats max = hn::Max(old_max, column_max(scores, rows, column));
    const Floats shift = finite_shift(max);
    Floats sum = splat(0);
    for (int row = 0; row < rows; ++row) {
      const Floats weight = exp_of_negative(hn::Sub(load(scores.at<float>(row, column)), shift));
      store(weight, weights + row * kTile + column);
      sum = hn::Add(sum, weight);
    }
    const Floats rescale = exp_of_negative(hn::Sub(old_max, shift));
    store(max, &softmax.max[column]);
    store(hn::MulAdd(load(&softmax.sum[column]), rescale, sum), &softmax.sum[column]);
    store(rescale, &softmax.rescale[column]);
    any_weight |= any_nonzero(sum);
  }
  return any_weight;
}

inline bool recompute_softmax(const Tile& tile, Operand scores, const SavedSoftmax& softmax,
                              float* weights) {
  const int rows = tile.keys;
  Floats any_bits = splat(0);
  for (int column = 0; column < tile.queries; column += kLanes) {
    const Floats lse = finite_shift(load(&softmax.lse[column]));
    const Floats residual = load(&softmax.lse_residual[column]);
    for (int row = 0; row < rows; ++row) {
      const Floats score = load(scores.at<float>(row, column));
      const Floats weight = exp_of_negative(hn::Sub(hn::Sub(score, lse), residual));
      store(weight, weights + row * kTile + column);
      any_bits = hn::Or(any_bits, weight);
    }
  }
  return any_nonzero(any_bits);
}

inline void normalise(const RunningSoftmax& softmax, int64_t rows, Matrix output) {
  for (int column = 0; column < kTile; column += kLanes) {
    const Floats sum = load(&softmax.sum[column]);
    const auto no_key = hn::Eq(sum, splat(0));
    for (int64_t row = 0; row < rows; ++row) {
      float* values = output.row(row) + column;
      store(hn::IfThenZeroElse(no_key, hn::Div(load(values), sum)), values);
    }
  }
}

inline void differentiate_softmax(const Tile& tile, const float* weights, Operand slopes,
                                  const SavedSoftmax& softmax, float* gradients) {
  const int rows = tile.keys;
  for (int column = 0; column < tile.queries; column += kLanes) {
    const Floats delta = load(&softmax.delta[column]);
    for (int row = 0; row < rows; ++row) {
      float* gradient = gradients + row * kTile + column;
      const Floats weight = load(weights + row * kTile + column);
      const Floats slope = load(slopes.at<float>(row, column));
      const Floats product = hn::Mul(hn::Mul(weight, hn::Sub(load(gradient), delta)), slope);
      // The slope of a masked pair may be NaN.
      store(hn::IfThenZeroElse(hn::Eq(weight, splat(0)), product), gradient);
    }
  }
}

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
