// Sums of products, in short runs.
#if defined(KEEL_ATTENTION_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ATTENTION_MULTIPLY_INL_H
#undef KEEL_ATTENTION_MULTIPLY_INL_H
#else
#define KEEL_ATTENTION_MULTIPLY_INL_H
#endif

#include <algorithm>

#include "attention/cpu/kernels.h"
#include "base/cpu/floats-inl.h"
#include "base/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

using namespace keel::HWY_NAMESPACE;

// Terms in a run. At depth 128 this halves the rounding error, for one more addition in 32.
inline constexpr int64_t kRunDepth = 32;

inline void dot_columns(Matrix a, Matrix b, int64_t rows, PerQuery& dots) {
  for (int column = 0; column < kTile; column += kLanes) {
    Floats total = splat(0);
    for (int64_t first = 0; first < rows; first += kRunDepth) {
      Floats sum = splat(0);
      for (int64_t row = first; row < std::min(rows, first + kRunDepth); ++row) {
        sum = hn::MulAdd(load(a.row(row) + column), load(b.row(row) + column), sum);
      }
      total = hn::Add(total, sum);
    }
    store(total, &dots[column]);
  }
}

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
