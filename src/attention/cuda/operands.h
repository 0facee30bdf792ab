// What a kernel is compiled to multiply, and how wide heads are cut to fit one.
#pragma once

#include <cstdint>

#include "attention/problem.h"

namespace keel::attention::cuda {

inline constexpr int kMostHeadDim = 512;
inline constexpr int kMostDecodedKeyDim = 576;  // DeepSeek's latent keys.
inline constexpr int kWidestSums = 256;         // The columns of a result that registers can hold.

// The widths may be above the head dimensions, whose rows are then padded with zeros.
struct Operands {
  DType dtype = DType::kBFloat16;        // Of the query and the results.
  DType cache_dtype = DType::kBFloat16;  // Of the keys and values.
  int qk_width = 0;
  int value_width = 0;

  auto operator<=>(const Operands&) const = default;
};

// The width that serves a head dimension: a multiple of `step`, which doubles above 128 and again
// above 256. That keeps both the padding and the number of kernels small.
int width_for(int64_t dimension, int step);

// A forward pass sums at most kWidestSums columns of the output at a time, in parts of equal width.
Operands forward_operands(const Problem& problem, int step);
Operands backward_operands(const Problem& problem, int step);

// Up to `count` of a tensor's last columns, from `first` on. There may be none.
TensorView columns_of(TensorView tensor, int64_t first, int64_t count);

}  // namespace keel::attention::cuda
