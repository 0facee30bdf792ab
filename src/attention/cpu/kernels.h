// The inner loops, compiled once for each instruction set. All else in this folder is portable.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "attention/compiler/graph.h"
#include "attention/cpu/tile.h"
#include "base/cpu/matrix.h"
#include "keel/tensor.h"

namespace keel::attention::cpu {

using Matrix = MatrixOf<float>;
using Product = ProductOf<float>;

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kTile>;

// The online softmax of each query, over the tiles seen so far.
struct alignas(64) RunningSoftmax {
  PerQuery max;
  PerQuery sum;      // Of exp(score - max).
  PerQuery rescale;  // What the latest tile's new maximum multiplied the earlier weights by.
};

// What the backward pass knows of each query.
struct alignas(64) SavedSoftmax {
  PerQuery lse;
  PerQuery lse_residual;
  PerQuery delta;  // The weighted mean of the weights' gradients, less the LSE's gradient.
};

// One elementwise operation. The result's rows are kTile elements apart.
struct Call {
  void* result = nullptr;
  std::array<Operand, 3> operands;
  int rows = 0;
  int columns = 0;
};

using Elementwise = void (*)(const Call&);

// Unless a comment says otherwise, a kernel rounds its columns up to whole vectors.
struct Kernels {
  const char* name;

  void (*multiply)(const Product& product);

  // The same, summed in short runs: for scores and their gradients, whose errors the softmax passes
  // on to whole rows of the results.
  void (*multiply_in_runs)(const Product& product);

  // Writes the scores, with -inf where `keep` is false.
  void (*mask_scores)(const Tile& tile, Operand keep, Operand scores, float* masked);

  // Both write a tile of weights and return whether any is not zero. The first leaves them
  // unnormalised.
  bool (*advance_softmax)(const Tile& tile, Operand scores, RunningSoftmax& softmax,
                          float* weights);
  bool (*recompute_softmax)(const Tile& tile, Operand scores, const SavedSoftmax& softmax,
                            float* weights);

  // Divides each query's column by its sum, or zeroes it if the query had no key.
  void (*normalise)(const RunningSoftmax& softmax, int64_t rows, Matrix output);

  // Turns the gradients of the weights into those of the unmodified scores, in place.
  void (*differentiate_softmax)(const Tile& tile, const float* weights, Operand slopes,
                                const SavedSoftmax& softmax, float* gradients);

  // The dot product of each column of `a` with that of `b`, rounded as `multiply_in_runs` does.
  void (*dot_columns)(Matrix a, Matrix b, int64_t rows, PerQuery& dots);

  // These are exact about their columns.
  int (*count_true)(const Tile& tile, Operand bools);
  void (*read_rows)(const TensorRows& source, float scale, Matrix target);
  void (*dequantize_rows)(const TensorRows& float8, float scale, Matrix target);
  void (*write_rows)(Matrix source, float scale, const TensorRows& target);
  void (*transpose)(Matrix source, int64_t rows, int64_t columns, Matrix target);

  // Null where there is no vector form. `operand` is the lane of the last operand. Int32 forms are
  // right only where the true result fits an int32.
  Elementwise (*find_elementwise)(Op op, Lane operand, Lane result);
};

// Those of the best instruction set that this processor has.
const Kernels& best_kernels();

}  // namespace keel::attention::cpu
