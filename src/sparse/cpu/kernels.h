// The inner loops, compiled once for each instruction set. All else in this folder is portable.
//
// Both products multiply only the kept values, as the GPU does. They differ in what a vector holds:
// neighbouring values of one row for a few tokens, and neighbouring tokens for many.
#pragma once

#include <array>
#include <cstdint>

#include "base/cpu/float8.h"
#include "base/cpu/matrix.h"
#include "keel/tensor.h"
#include "sparse/cpu/packed_rows.h"

namespace keel::sparse::cpu {

// The rows of a weight that one task covers.
inline constexpr int kBlockRows = 128;

// The product for many tokens takes its input as panels: [columns, kPanelTokens] floats.
inline constexpr int kPanelTokens = 64;

// Columns that are multiplied in one go. That much of a panel fills half of a 32 KiB cache.
inline constexpr int kStepColumns = 64;
inline constexpr int kStepValues = kStepColumns / 2;

// Rows whose `meta` the product for a few tokens gathers in one go.
inline constexpr int kGatheredRows = 16;

struct RowBlock {
  const PackedRows& weight;
  int64_t first = 0;
  int rows = 0;
};

// The kept values of one row in one step, and where the inputs of each lie in that part of a panel.
struct alignas(64) StepRow {
  std::array<float, kStepValues> values;
  std::array<int32_t, kStepValues> offsets;
};

struct DecodedSlab {
  std::array<std::array<StepRow, kBlockRows>, kSlabColumns / kStepColumns> steps;
};

struct Kernels {
  // Takes a single row, and returns its scale.
  float (*quantize_row)(const TensorRows& row, DType format, uint8_t* codes);

  void (*read_rows)(const TensorRows& source, float scale, MatrixOf<float> target);
  void (*write_rows)(MatrixOf<float> source, float scale, const TensorRows& target);

  // `input` is bfloat16 [tokens, 2 * kept], and `sums` [tokens, kBlockRows]. `scratch` has room for
  // the `meta` of kGatheredRows rows.
  void (*multiply_few)(const RowBlock& block, const uint16_t* input, int tokens, uint8_t* scratch,
                       float* sums);

  // `panels` has whole slabs of columns, and `sums` is [panels, kBlockRows, kPanelTokens].
  void (*multiply_many)(const RowBlock& block, const float* panels, int tokens,
                        DecodedSlab& scratch, float* sums);
};

// Those of the best instruction set that this processor has.
const Kernels& best_kernels();

}  // namespace keel::sparse::cpu
