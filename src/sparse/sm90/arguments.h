// What the host and the kernels agree on: tilings and kernel arguments. NVRTC compiles this too, so
// it uses no standard header.
#pragma once

#include "device/tensor_map.h"
#include "sparse/cuda/arguments.h"

namespace keel::sparse::sm90 {

using namespace cuda;

// How a linear kernel cuts up its work. Features are rows of the weight. A stage holds one step.
struct Tiling {
  int groups;  // Consumer warpgroups in a block.
  int slabs;   // For each of them.
  int tokens;  // In a tile.
  int stages;
  int boxes;   // Of output, for each warpgroup.
  int splits;  // Blocks in a cluster that share a tile, each summing a part of the columns.

  constexpr int features() const { return groups * slabs * kSlabRows; }

  // In each box of output that TMA stores.
  constexpr int box_tokens() const { return tokens % 32 == 0 ? 32 : 16; }

  // Large tiles need the registers of a whole producer warpgroup. Otherwise a warp is enough, and
  // leaves room for the next kernel's block to start beside this one.
  constexpr bool moves_registers() const { return groups > 2 || slabs * tokens > 128; }
  constexpr int threads() const { return groups * 128 + (moves_registers() ? 128 : 32); }

  constexpr int stage_bytes() const { return (features() * 5 / 8 + tokens) * kStepColumns; }
  constexpr int shared_bytes() const {
    return stages * stage_bytes() + groups * (boxes * box_tokens() * kSlabRows * 2 + 1024) + 1024;
  }
};

struct LinearArguments {
  device::TensorMap input;
  device::TensorMap last_input;  // Its box has `last_tokens` rows, for the tile at the input's end.
  device::TensorMap values, meta, output_map;
  Matrix value_lines, meta_lines;  // For prefetching. The positions have a row for each step.
  void* output;
  Scaling scaling;
  int tokens;
  int last_tokens;
  int features;
  int steps;
  TileList list;
  int token_tiles;
  int feature_tiles;
  int first_feature;  // Of this launch.
};

}  // namespace keel::sparse::sm90
