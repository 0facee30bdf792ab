// What the host and the kernels of both GPU back ends agree on. NVRTC compiles this too, so it uses
// no standard header.
#pragma once

#include "attention/compiler/axis.h"
#include "attention/dropout.h"
#include "device/exact_sum.h"

namespace keel::attention::cuda {

inline constexpr int kWidestTile = 128;  // In queries or in keys. Every other tile divides it.
inline constexpr int kWideHeadDim = 256;
inline constexpr int kSupportThreads = 128;

// What a kernel does besides plain attention.
struct Features {
  bool drops = false;
  bool finds_max_scores = false;
  bool takes_turns = false;  // In adding to dQ.
};

inline constexpr int kGranule = 64;  // Indices that share one entry in a table of bounds.

// Entries in a table of values for each batch and head. Whole tiles fit, so no read needs a check.
constexpr long long table_length(Axis axis, long long queries, long long keys) {
  const long long query_span = (queries + kWidestTile - 1) / kWidestTile * kWidestTile;
  // A half tile of keys reads a whole tile's window.
  const long long key_span = (keys + kWidestTile - 1) / kWidestTile * kWidestTile + kWidestTile / 2;
  if (axis == Axis::kNone) return kGranule;
  return (axis != Axis::kKey ? query_span : 0) + (axis != Axis::kQuery ? key_span : 0);
}

// For tiles that take every `period`-th index, a table has that many entries once for each residue
// of the query or the key, or for each difference of the two.
constexpr int count_phases(Axis axis, int period) {
  return axis == Axis::kNone ? 1 : axis == Axis::kDistance ? 2 * period - 1 : period;
}

// Entries that cover any one tile.
constexpr int window_length(Axis axis) {
  if (axis == Axis::kNone) return 4;  // The 16 bytes of the smallest copy.
  return axis == Axis::kDistance ? 2 * kWidestTile : kWidestTile;
}

// How a block mask lines up with the tiles.
enum class Blocks {
  kNone,
  kWholeTiles,  // Each tile lies in one block.
  kAnySize,
};

struct BlockStates {
  unsigned char* data;
  long long strides[4];  // Zero where batch or heads are broadcast.
  int query_block;
  int key_block;
};

inline constexpr int kProgramWords = 160;

// What a rendered program reads.
struct ProgramArguments {
  int batch;
  int heads;
  int queries;
  int keys;
  BlockStates blocks;
  // For each capture its address, sizes and strides; then the address of each table.
  long long words[kProgramWords];
};

// Hands work items to a grid. An item is one tile of queries (forward) or of keys
// (backward) in one slice, which is a batch and a head.
struct Schedule {
  unsigned* claimed;  // Starts at zero. Null when there is a block for each item.
  int slices;
  int tiles;
  int slices_per_round;  // So many run side by side, with the operands that they share in L2.
};

struct DropoutArguments {
  const long long* seed;
  DropoutRule rule;
};

struct StridedTensor {
  void* data;
  long long strides[4];
};

struct CopyArguments {
  StridedTensor from, to;
  long long sizes[4];
};

struct RoundArguments {
  const device::ExactSum* sums;
  float* gradient;
  long long count;
};

}  // namespace keel::attention::cuda
