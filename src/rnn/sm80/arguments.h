// What the host tells the kernels. NVRTC compiles this too, so it includes nothing standard.
#pragma once

#include "rnn/cuda/arguments.h"

namespace keel::rnn::sm80 {

using cuda::kCell;
using cuda::kHidden;
using cuda::kThreads;
using cuda::kWarps;
using cuda::Part;
using cuda::Tensors;

// A patch is 16 sequences by 16 units. Weights come in blocks of 16 units by 16 terms.
inline constexpr int kPatchSide = 16;
inline constexpr int kPatchElements = kPatchSide * kPatchSide;
inline constexpr int kSavedGates = 4;

// The patches that a warp computes at once, which make an item.
struct Tiling {
  int rows;
  int units;

  constexpr bool is_single() const { return rows * units == 1; }
};

// Where the warps that share an item add up their sums.
constexpr int partial_sum_bytes(int splits) {
  return splits == 1 ? 0 : kWarps * kSavedGates * kPatchElements * static_cast<int>(sizeof(float));
}

// Counters are polled, so each has a cache line to itself.
inline constexpr int kArrivalsStride = 32;

// One product of a step. A layer has the recurrent one, and may have a projection after it.
struct Phase {
  void* weights;       // Blocks, as [tile of units][tile of terms][gate].
  void* operands;      // Patches from the phase before, as [2][tile of rows][depth].
  unsigned* arrivals;  // For each item's rows, how many items the phase before has finished.
  int units;
  int depth;  // Blocks to sum over.
  int unit_items;
  int unit_items_per_block;
};

struct Schedule {
  Phase phases[2];
  int row_items;
  int row_items_per_block;
  int slices;  // Thread blocks that share the same rows.
  int splits;  // Warps that share an item.
  bool weights_are_resident;
};

template <class PassTensors>
struct LoopArguments : PassTensors {
  Schedule schedule;
  void* carried;  // A float32 patch of each tile, from one step to the next.
};

using ForwardArguments = LoopArguments<cuda::ForwardTensors>;

struct BackwardArguments : LoopArguments<cuda::BackwardTensors> {
  float* bias_sums;  // [tile of rows][tile of units][gate][unit]
};

// Products of plain matrices go through shared memory in panels.
inline constexpr int kPanelLines = 128;
inline constexpr int kPanelLineBytes = 128;
inline constexpr int kPanelStages = 3;
inline constexpr int kPanelSharedBytes = kPanelStages * 2 * kPanelLines * kPanelLineBytes;
static_assert(kPanelSharedBytes < 99 * 1024, "The least that any card has.");
inline constexpr int kStepUnits = kPanelLines / kSavedGates;

struct StepArguments : cuda::ForwardTensors {
  const void* input;
  const void* input_weight;
  const void* hidden_weight;
  int inputs;
};

// Strides are in elements.
struct PackingJob {
  const void* source;
  void* blocks;
  long long unit_stride;
  long long term_stride;
  long long gate_stride;
  int units;
  int terms;
  int gates;
  long long block_count;
};

struct PackArguments {
  PackingJob jobs[2];
  unsigned* zeros;
  long long zero_count;
};

// A line is a row of a left factor, or a column of a right one.
struct Factor {
  const float* data;
  long long stride;
  long long lines;
};

struct ProductArguments {
  Factor left;
  Factor right;
  long long terms;
  float* result;
  long long result_stride;
  float* partial_sums;
  int splits;
};

struct BiasArguments {
  const float* sums;
  void* input_bias;
  void* hidden_bias;
  int row_tiles;
  int hidden;
  bool is_gru;
};

}  // namespace keel::rnn::sm80
