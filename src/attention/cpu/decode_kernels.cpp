#include "attention/cpu/decode_kernels.h"

#include "base/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/decode_kernels.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "attention/cpu/vector/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {
namespace {

// Queries that share each vector of keys or values once it is loaded and widened.
constexpr int kBlockQueries = 4;
// Sums held in registers: enough to hide the latency of a multiply-add.
constexpr int kBlockSums = 8;

template <typename T>
HWY_INLINE Floats load_row(const ScatteredRows& source, int row, int64_t column) {
  return load(static_cast<const T*>(source.rows[row]) + column);
}

template <typename T, int kQueries>
void score_block(Matrix queries, const ScatteredRows& keys, Matrix scores) {
  constexpr int kKeys = 2;
  for (int first = 0; first < kTile; first += kKeys) {
    Floats sums[kQueries][kKeys];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 8
    for (int i = 0; i < kQueries * kKeys; ++i) sums[i / kKeys][i % kKeys] = splat(0);
    for (int64_t column = 0; column < keys.columns; column += kLanes) {
#pragma GCC unroll 2
      for (int k = 0; k < kKeys; ++k) {
        const Floats key = load_row<T>(keys, first + k, column);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) {
          sums[q][k] = hn::MulAdd(load(queries.row(q) + column), key, sums[q][k]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kQueries * kKeys; ++i) {
      scores.row(i / kKeys)[first + i % kKeys] = sum_of_lanes(sums[i / kKeys][i % kKeys]);
    }
  }
}

// Covers the columns from `column` on, with ever narrower blocks.
template <typename T, int kQueries, int kVectors = kBlockSums / kQueries>
void accumulate_block(Matrix weights, const float* rescale, const ScatteredRows& values,
                      Matrix totals, int64_t column) {
  constexpr int64_t kStep = kLanes;
  for (; column + kVectors * kStep <= values.columns; column += kVectors * kStep) {
    Floats sums[kQueries][kVectors];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 8
    for (int i = 0; i < kQueries * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
    for (int key = 0; key < kTile; ++key) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats value = load_row<T>(values, key, column + v * kStep);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = hn::MulAdd(splat(weights.row(q)[key]), value, sums[q][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kQueries * kVectors; ++i) {
      const int q = i / kVectors;
      float* total = totals.row(q) + column + i % kVectors * kStep;
      store(hn::MulAdd(load(total), splat(rescale[q]), sums[q][i % kVectors]), total);
    }
  }
  if constexpr (kVectors > 1) {
    accumulate_block<T, kQueries, kVectors / 2>(weights, rescale, values, totals, column);
  }
}

// Calls `block<T, kQueries>(first)` on ever smaller blocks of queries.
template <typename T, int kQueries = kBlockQueries, typename Block>
void for_each_block(int64_t first, int64_t count, Block block) {
  for (; first + kQueries <= count; first += kQueries) {
    block.template operator()<T, kQueries>(first);
  }
  if constexpr (kQueries > 1) for_each_block<T, kQueries / 2>(first, count, block);
}

template <typename Block>
void for_each_block_in(DType dtype, int64_t count, Block block) {
  with_float_type(dtype, [&]<typename T>(T) { for_each_block<T>(0, count, block); });
}

void score(Matrix queries, int64_t count, const ScatteredRows& keys, Matrix scores) {
  for_each_block_in(keys.dtype, count, [&]<typename T, int kQueries>(int64_t first) {
    score_block<T, kQueries>(queries.from(first, 0), keys, scores.from(first, 0));
  });
}

float weigh(float* scores, PartialSoftmax& softmax) {
  const Floats old_max = splat(softmax.max);
  Floats max = old_max;
  for (int key = 0; key < kTile; key += kLanes) max = hn::Max(max, load(scores + key));
  max = hn::MaxOfLanes(kFloats, max);
  const Floats shift = finite_shift(max);
  Floats sum = splat(0);
  for (int key = 0; key < kTile; key += kLanes) {
    const Floats weight = exp_of_negative(hn::Sub(load(scores + key), shift));
    store(weight, scores + key);
    sum = hn::Add(sum, weight);
  }
  const float rescale = hn::GetLane(exp_of_negative(hn::Sub(old_max, shift)));
  softmax = {hn::GetLane(max), softmax.sum * rescale + sum_of_lanes(sum)};
  return rescale;
}

void accumulate(Matrix weights, const float* rescale, int64_t count, const ScatteredRows& values,
                Matrix sums) {
  for_each_block_in(values.dtype, count, [&]<typename T, int kQueries>(int64_t first) {
    accumulate_block<T, kQueries>(weights.from(first, 0), rescale + first, values,
                                  sums.from(first, 0), 0);
  });
}

const DecodeKernels* decode_kernel_table() {
  static constexpr DecodeKernels kTable{.score = score, .weigh = weigh, .accumulate = accumulate};
  return &kTable;
}

}  // namespace
}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::attention::cpu {

HWY_EXPORT(decode_kernel_table);

const DecodeKernels& best_decode_kernels() { return *HWY_DYNAMIC_DISPATCH(decode_kernel_table)(); }

}  // namespace keel::attention::cpu
#endif
