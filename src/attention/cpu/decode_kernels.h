// The inner loops of decoding. With too few queries to fill a vector, vectors run along the head
// dimension in the products and along the keys in the softmax.
#pragma once

#include <array>

#include "attention/cpu/kernels.h"

namespace keel::attention::cpu {

// A tile's keys or values, wherever their pages are. Each row is dense and has whole vectors.
struct ScatteredRows {
  std::array<const void*, kTile> rows{};
  DType dtype = DType::kFloat32;
  int64_t columns = 0;
};

// One query's softmax over the keys seen so far.
struct PartialSoftmax {
  float max = kMinusInfinity;
  float sum = 0;  // Of exp(score - max).
};

// Each of `count` queries has a row in each matrix. Rows of scores and weights have kTile columns.
struct DecodeKernels {
  void (*score)(Matrix queries, int64_t count, const ScatteredRows& keys, Matrix scores);

  // Turns one query's scores into weights. Returns what its earlier sums must be multiplied by.
  float (*weigh)(float* scores, PartialSoftmax& softmax);

  // sums = sums * rescale + weights * values
  void (*accumulate)(Matrix weights, const float* rescale, int64_t count,
                     const ScatteredRows& values, Matrix sums);
};

// Those of the best instruction set that this processor has.
const DecodeKernels& best_decode_kernels();

}  // namespace keel::attention::cpu
