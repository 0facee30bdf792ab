// What the host and the float32 kernels agree on. NVRTC compiles this too.
#pragma once

#include "attention/cuda/arguments.h"

namespace keel::attention::sm80 {

using namespace cuda;

// A kernel is compiled for a width, to which it pads the rows of all its tensors with zeros.
inline constexpr int kWidthStep = 32;

// The width for rows of up to 256 elements. Above 128, each half of it is a whole number of steps.
constexpr int width_for(int elements) {
  const int step = elements <= 128 ? kWidthStep : 2 * kWidthStep;
  return (elements + step - 1) / step * step;
}

// Floats after each row in shared memory, so that neither product has a bank conflict.
inline constexpr int kRowPadding = 4;

// A block holds some rows of one side, queries or keys, and streams those of the other past them.
struct Tiling {
  int width;
  int held;
  int streamed;
  int parts;  // So many warps share 16 held rows, each summing a part of the columns.
  int held_tensors;

  constexpr int threads() const { return held / 16 * parts * 32; }

  // Two stages, each with rows of two tensors and at most one Statistics for each row.
  constexpr int shared_bytes() const {
    return (held_tensors * held + 4 * streamed) * (width + kRowPadding) * 4 + 2 * streamed * 16;
  }
};

// Small blocks share a multiprocessor, so that one's softmax runs under another's products.
constexpr Tiling forward_tiling(int width) { return {width, 64, width <= 128 ? 32 : 16, 1, 1}; }

// Above a width of 64 only one block fits, so it is as large as shared memory allows.
constexpr Tiling query_gradient_tiling(int width) {
  return {width, width > 64 && width <= 128 ? 128 : 64, width <= 128 ? 32 : 16, 1, 2};
}

// A warp has registers for 128 columns of dK and dV.
constexpr Tiling key_gradient_tiling(int width) {
  Tiling tiling = query_gradient_tiling(width);
  tiling.parts = width <= 128 ? 1 : 2;
  return tiling;
}

// A matrix for each batch and head.
struct Matrices {
  StridedTensor tensor;
  int rows;
  int columns;
  bool has_aligned_rows;  // Each is a dense run of whole 16-byte chunks.
};

struct Operands {
  Matrices query, key, value;
  float scale;
  int key_heads;
  int heads_per_key_head;
  DropoutArguments dropout;
  ProgramArguments program;
};

struct ForwardArguments {
  Operands operands;
  Matrices output;
  float* lse;
  float* lse_residual;
  float* max_scores;  // May be null.
};

// What the backward pass needs to know about a query.
struct alignas(16) Statistics {
  float lse;         // +inf for a query with no keys, which makes its weights zero.
  float correction;  // What the LSE's residual multiplies the weights by.
  float delta;       // output . d_output - d_lse
};

struct BackwardArguments {
  Operands operands;
  Matrices output, d_output, d_query, d_key, d_value;
  StridedTensor d_lse;  // May be null.
  const float* lse;
  const float* lse_residual;
  Statistics* statistics;  // Scratch memory, [batch, heads, queries].
};

}  // namespace keel::attention::sm80
