// A run of a component's samples at full resolution, as libjpeg-turbo upsamples them.
#pragma once

#include "jpeg/cuda/kernels/arena.cuh"
#include "jpeg/cuda/kernels/bytes.cuh"

namespace keel::jpeg::cuda {

struct Run {
  int values[kRunPixels];
};

// The triangle filter weighs the nearer sample 3 and the farther 1. Its rounding terms alternate,
// so that they add no bias. It stops at the plane's true edge, not at its padding.
class Upsampler {
 public:
  KEEL_DEVICE Upsampler(const Arguments& arguments, const Plane& plane, Upsampling upsampling)
      : plane_(plane), arguments_(arguments), upsampling_(upsampling) {}

  // `x` is a multiple of the run's length.
  KEEL_DEVICE Run run_at(int x, int y) const {
    if (upsampling_.horizontal == 1 && upsampling_.vertical == 1) return load(x, y);
    if (!upsampling_.smooth) return repeat(x, y);
    if (upsampling_.vertical == 1) return widen<2>(load_half(x, y), 1, 2);

    const int nearer = y / 2;
    const int farther = y % 2 == 0 ? max(nearer - 1, 0) : min(nearer + 1, plane_.height - 1);
    if (upsampling_.horizontal == 2) {
      return widen<4>(blend(load_half(x, nearer), load_half(x, farther)), 8, 7);
    }
    Run run = blend(load(x, nearer), load(x, farther));
#pragma unroll
    for (int& value : run.values) value = (value + 1 + y % 2) >> 2;
    return run;
  }

 private:
  // The samples under a run that is twice as wide, and one more on each side.
  struct HalfRun {
    int values[kRunPixels / 2 + 2];
  };

  KEEL_DEVICE const u8* row(int y) const {
    return at(arguments_, plane_.samples + i64{y} * plane_.pitch);
  }

  KEEL_DEVICE Run load(int x, int y) const {
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(row(y) + x));
    Run run;
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) run.values[i] = byte_of(words, i);
    return run;
  }

  KEEL_DEVICE HalfRun load_half(int x, int y) const {
    const int first = x / 2;
    const int last = plane_.width - 1;
    const u32 word = __ldg(reinterpret_cast<const u32*>(row(y) + first));
    HalfRun half;
    half.values[0] = __ldg(row(y) + max(first - 1, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) half.values[1 + i] = byte_of(word, min(i, last - first));
    half.values[5] = __ldg(row(y) + min(first + 4, last));
    return half;
  }

  KEEL_DEVICE Run repeat(int x, int y) const {
    const u8* samples = row(y / upsampling_.vertical);
    Run run;
#pragma unroll
    for (int i = 0; i < kRunPixels; ++i) {
      run.values[i] = __ldg(samples + min((x + i) / upsampling_.horizontal, plane_.width - 1));
    }
    return run;
  }

  template <class Samples>
  KEEL_DEVICE static Samples blend(Samples nearer, const Samples& farther) {
#pragma unroll
    for (u32 i = 0; i < sizeof(Samples) / sizeof(int); ++i) {
      nearer.values[i] = 3 * nearer.values[i] + farther.values[i];
    }
    return nearer;
  }

  template <int kShift>
  KEEL_DEVICE static Run widen(const HalfRun& half, int left_rounding, int right_rounding) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRunPixels / 2; ++i) {
      const int nearer = 3 * half.values[i + 1];
      run.values[2 * i] = (nearer + half.values[i] + left_rounding) >> kShift;
      run.values[2 * i + 1] = (nearer + half.values[i + 2] + right_rounding) >> kShift;
    }
    return run;
  }

  Plane plane_;
  const Arguments& arguments_;
  Upsampling upsampling_;
};

}  // namespace keel::jpeg::cuda
