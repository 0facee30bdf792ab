// What the host and the kernels agree on: tilings and arguments. NVRTC compiles this too.
#pragma once

#include "attention/cuda/arguments.h"

namespace keel::attention::sm80 {

using namespace cuda;

inline constexpr int kStripRows = 16;  // The height of one mma.sync.

// A block holds some rows of one side, queries or keys, and streams those of the other past them.
struct Tiling {
  int width;  // The rows of all tensors are padded with zeros to so many elements.
  int held;
  int streamed;
  int warps;
  int stages;  // With two, the next tile arrives while the block works on this one.

  constexpr int threads() const { return 32 * warps; }
};

enum class Job { kOutput, kQueryGradient, kKeyGradient };

// Floats after each row in shared memory, so that neither float32 product has a bank conflict.
inline constexpr int kRowPadding = 4;

inline constexpr int kStatisticsBytes = 16;
inline constexpr int kTileAlignment = 1024;  // Of 16-bit tiles, for their swizzle.

// The rows that a block keeps: those of one or two held tensors, and of two in each stage.
constexpr int count_rows(Job job, const Tiling& tiling) {
  return (job == Job::kOutput ? 1 : 2) * tiling.held + 2 * tiling.stages * tiling.streamed;
}

constexpr int float32_shared_bytes(Job job, const Tiling& tiling) {
  const int statistics = job == Job::kKeyGradient ? tiling.streamed * kStatisticsBytes : 0;
  return count_rows(job, tiling) * (tiling.width + kRowPadding) * 4 + tiling.stages * statistics;
}

constexpr int half_shared_bytes(Job job, const Tiling& tiling) {
  const int statistics = ((tiling.streamed * kStatisticsBytes - 1) | (kTileAlignment - 1)) + 1;
  const int weights_and_gradients = 2 * tiling.held * tiling.streamed * 2;
  return count_rows(job, tiling) * tiling.width * 2 +
         (job == Job::kKeyGradient ? tiling.stages * statistics + weights_and_gradients : 0);
}

// A matrix for each batch and head.
struct Matrices {
  StridedTensor tensor;
  int rows;
  int columns;
  bool has_aligned_rows;  // Each is a dense run of whole 16-byte chunks. Always so in 16 bits.
};

struct Operands {
  Matrices query, key, value;
  float scale;
  int key_heads;
  int heads_per_key_head;
  Schedule schedule;  // With a block for each item.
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
struct alignas(kStatisticsBytes) Statistics {
  float lse;  // +inf for a query with no keys, which makes its weights zero.
  // For the LSE's residual. In float32 it multiplies the weights, and in 16 bits it is added to
  // their exponent of two.
  float correction;
  float delta;  // output . d_output - d_lse
};

struct BackwardArguments {
  Operands operands;
  Matrices output, d_output, d_query, d_key, d_value;
  StridedTensor d_lse;  // May be null.
  const float* lse;
  const float* lse_residual;
  float gradient_scale;    // The scale, times the modification's slope if that is a constant.
  Statistics* statistics;  // Scratch memory, [batch, heads, queries].
  // Where dQ is summed atomically: zeros, [batch, heads, strips of queries, 16 x width].
  float* query_sums;
  int strips;  // In each slice. Whole tiles fit.
};

}  // namespace keel::attention::sm80
