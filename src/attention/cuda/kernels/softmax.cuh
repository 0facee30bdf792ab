// A softmax over tiles that arrive one at a time, for the two rows that a thread holds.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/tile.cuh"

namespace keel::attention::cuda {

using namespace device;

// Weights are exp(score - reference). The reference trails the row's maximum until a weight would
// exceed 2^kHeadroom, so that after the first few tiles the output seldom needs rescaling.
//
// With `kUnmodified`, scores are raw products, and one fused multiply-add scales and shifts them.
// That rounds the shift, so large ones are shifted first, which is exact. Modified scores always
// are, since -1e9 is a popular mask.
template <bool kUnmodified>
class OnlineSoftmax {
  static constexpr float kHeadroom = 8;  // Well inside float16's range.
  static constexpr float kLargestWeight = 1 << 15;

 public:
  struct Rescale {
    bool needed;  // The same in the whole warp.
    float factors[2];
  };

  struct Total {
    float reciprocal;
    float lse;
    float lse_residual;
  };

  KEEL_DEVICE explicit OnlineSoftmax(float scale)
      : scale_(kUnmodified ? scale : 1), to_base2_(kUnmodified ? scale * kLog2E : kLog2E) {}

  // Whether the last tile left the references as they were. The next will probably do so too, so it
  // may skip `observe` and ask `fits` instead.
  KEEL_DEVICE bool is_settled() const { return is_settled_; }

  // Says what the sums over earlier tiles must be multiplied by.
  template <int kColumns>
  KEEL_DEVICE Rescale observe(Accumulator<kColumns>& scores) {
    // Two chains for each row halve the wait for one maximum after another.
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < scores.kSize; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
    const float peak[2] = {fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])};
#pragma unroll
    for (int row = 0; row < 2; ++row) greatest_[row] = fmaxf(greatest_[row], peak[row]);
    const float growth = fmaxf(peak[0] - reference_[0], peak[1] - reference_[1]);
    Rescale rescale{__any_sync(kAllLanes, growth * to_base2_ > kHeadroom || is_large_) != 0,
                    {1, 1}};
    is_settled_ =
        !rescale.needed && __all_sync(kAllLanes, fminf(reference_[0], reference_[1]) > -kInfinity);
    if (rescale.needed) {
      raise_references(peak, rescale.factors);
      if (is_large_) {
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) scores[i] -= pivot(scores.which_row(i));
      }
    }
    return rescale;
  }

  // Turns scores into weights, and returns their sums for `add`.
  template <int kColumns>
  KEEL_DEVICE float2 exponentiate(Accumulator<kColumns>& scores) const {
    float sums[2];
    const float factor = is_large_ ? 0 : to_base2_;
    const float shift[2] = {pivot(0) * factor, pivot(1) * factor};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int row = scores.which_row(i);
      scores[i] = fast_exp2(kUnmodified ? fmaf(scores[i], to_base2_, -shift[row])
                                        : __fsub_rn(scores[i], pivot(row)) * kLog2E);
      sums[row] = i == 2 * row ? scores[i] : sums[row] + scores[i];
    }
    return {sums[0], sums[1]};
  }

  // Whether float16 holds each of a tile's weights, as it always does once the tile is observed.
  KEEL_DEVICE bool fits(float2 sums) {
    const bool overflows = __any_sync(kAllLanes, fmaxf(sums.x, sums.y) > kLargestWeight) != 0;
    is_settled_ &= !overflows;
    return !overflows;
  }

  KEEL_DEVICE void add(float2 sums) {
    sum_[0] += sums.x;
    sum_[1] += sums.y;
  }

  KEEL_DEVICE Total total(int row) const {
    const float sum = sum_lanes<4>(sum_[row]);
    if (sum == 0) return {0, -kInfinity, 0};
    const float reference = __fmul_rn(pivot(row), scale_);
    const float rest = fmaf(__log2f(sum), kLn2, fmaf(pivot(row), scale_, -reference));
    const float lse = __fadd_rn(reference, rest);
    return {__fdividef(1, sum), lse, __fsub_rn(reference, lse) + rest};
  }

  // The reference and the sum, for a caller who joins several softmaxes.
  KEEL_DEVICE float2 partial(int row) const {
    return {scale_ * reference_[row], sum_lanes<4>(sum_[row])};
  }

  // The greatest modified score. Kernels that never ask pay nothing for it.
  KEEL_DEVICE float greatest(int row) const { return scale_ * max_lanes<4>(greatest_[row]); }

 private:
  KEEL_DEVICE void raise_references(const float (&peak)[2], float (&factors)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float before = reference_[row];
      reference_[row] = max_lanes<4>(fmaxf(before, peak[row]));
      factors[row] = fast_exp2((before - pivot(row)) * to_base2_);
      sum_[row] *= factors[row];
    }
    is_large_ = kUnmodified && fmaxf(fabsf(pivot(0)), fabsf(pivot(1))) * scale_ > kLargeScore;
  }

  // A row with no score yet must not compute -inf - -inf.
  KEEL_DEVICE float pivot(int row) const {
    return reference_[row] == -kInfinity ? 0 : reference_[row];
  }

  float scale_;
  float to_base2_;
  float greatest_[2] = {-kInfinity, -kInfinity};
  float reference_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // Of this thread's columns only.
  bool is_large_ = false;
  bool is_settled_ = false;
};

}  // namespace keel::attention::cuda
