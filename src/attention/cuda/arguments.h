// What the host and the kernels of both GPU back ends agree on. NVRTC compiles this too, so it uses
// no standard header.
#pragma once

#include "attention/compiler/axis.h"
#include "attention/cuda/sequence_arguments.h"
#include "attention/dropout.h"
#include "device/exact_sum.h"

namespace keel::attention::cuda {

inline constexpr int kWidestTile = 128;  // In queries or in keys. Every other tile divides it.
inline constexpr int kStripRows = 16;    // The height of a warp's share of a product.
inline constexpr int kSupportThreads = 128;
inline constexpr int kSupportQueries = kSupportThreads / 32 * kStripRows;  // A strip for each warp.

// What a kernel does besides plain attention.
struct Features {
  bool drops = false;
  bool finds_max_scores = false;
  bool deterministic = false;
};

// How tiles cover the queries or the keys. A tile takes every `period`-th index, so that many
// interleave. Some of the last may start past the end.
struct Tiles {
  unsigned rows;
  unsigned period = 1;

  constexpr unsigned span() const { return rows * period; }
  constexpr int count(unsigned length) const { return (length + span() - 1) / span() * period; }
  constexpr int first_of(unsigned tile) const { return tile / period * span() + tile % period; }
  constexpr unsigned number_of(unsigned first) const {
    return first / span() * period + first % period;
  }
  // From a tile's first index to just past its last.
  constexpr int reach() const { return span() - period + 1; }
};

struct TileShape {
  Tiles queries;
  Tiles keys;
  int heads = 1;  // A tile holds the same queries of so many heads of a group.
};

inline constexpr int kGranule = 64;  // Indices that share one entry in a table of bounds.

// Above a table of bounds, and above a block mask, lie coarser copies for the search for tiles.
// Each entry of one stands for so many of the one below, along each axis.
inline constexpr int kCoarsening = 32;

// Entries in a table of values for each batch and head. Whole tiles fit, so no read needs a check.
constexpr long long table_length(Axis axis, long long queries, long long keys) {
  const long long query_span = (queries + kWidestTile - 1) / kWidestTile * kWidestTile;
  // A narrow tile of keys reads a whole tile's window.
  const long long key_span = (keys + kWidestTile - 1) / kWidestTile * kWidestTile + kWidestTile;
  if (axis == Axis::kNone) return kGranule;
  return (axis != Axis::kKey ? query_span : 0) + (axis != Axis::kQuery ? key_span : 0);
}

// Packed sequences lie end to end in a table too. This leaves each the room that it would have
// alone, without a sum over those before it.
constexpr long long table_start(Axis axis, long long sequence, long long first_query,
                                long long first_key) {
  const long long query_tiles = first_query / kWidestTile + sequence;
  const long long key_tiles = first_key / kWidestTile + 2 * sequence;
  return ((axis != Axis::kKey ? query_tiles : 0) + (axis != Axis::kQuery ? key_tiles : 0)) *
         kWidestTile;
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
  int batch;  // The number of sequences.
  int heads;
  int queries;  // Of each sequence, or of all the packed ones together.
  int keys;     // Likewise. With pages, the capacity of each.
  bool has_coarse_bounds;
  BlockStates blocks;
  BlockStates coarse_blocks;  // The greatest state in each square of blocks.
  SequenceArguments sequences;
  // For each capture its address, sizes and strides; then the address of each table.
  long long words[kProgramWords];
};

struct DropoutArguments {
  const long long* seed;
  DropoutRule rule;
};

// What every kernel that sweeps over tiles takes.
struct CallArguments {
  float scale;
  int group;  // Heads for each key head.
  Schedule schedule;
  DropoutArguments dropout;
  ProgramArguments program;
};

struct StridedTensor {
  void* data;
  long long strides[4];
};

// A matrix for each batch and head.
struct Matrices {
  StridedTensor tensor;
  int columns;
  bool has_aligned_rows;  // Each is a dense run of whole 16-byte chunks. Always so in 16 bits.
};

// What the forward pass returns for each query besides its output.
struct Totals {
  float* lse;
  float* lse_residual;
  float* max_scores;  // May be null.
};

// What the backward pass sums up for each query before it starts.
struct Saved {
  Matrices output, d_output;
  StridedTensor d_lse;  // May be null.
  const float* lse;
  const float* lse_residual;
};

// Below this, rounding a multiple of a score moves a weight by far less than 16 bits resolve.
inline constexpr float kLargeScore = 512;

// What the backward pass needs to know about a query.
struct alignas(16) Statistics {
  // What is first taken off each score, which is exact near the greatest. For a modified score it
  // is the LSE, or +inf with no keys. For a bare product it is zero unless the LSE is large.
  float pivot;
  // For the rest of the LSE. In float32 it multiplies the weights, and in 16 bits it is added to
  // their exponent of two.
  float correction;
  float delta;               // output . d_output - d_lse
  int strip_has_pivots = 0;  // Only for bare products.
};

inline constexpr TileShape kAuditTiles{{kSupportQueries}, {kWidestTile}};

struct AuditArguments {
  IndexTensor lengths;  // Only in decoding.
  // Of the results. The program may have fewer batches and heads, and its queries are positions.
  int batch;
  int heads;
  int queries;
  Matrices output;
  int element_bytes;
  Totals totals;  // Null if there are no results.
  CallArguments call;
};

struct MarkedRowsArguments {
  const float* marks;  // Like the LSE.
  long long rows;
  int heads;
  int queries;
  Matrices output;
  int element_bytes;
  Totals totals;
  device::FaultLog faults;
};

struct CopyArguments {
  StridedTensor from, to;
  long long sizes[4];  // Of `to`.
  int from_columns;    // Zeros follow them.
};

struct RoundArguments {
  const device::ExactSum* sums;
  float* gradient;
  long long count;
};

}  // namespace keel::attention::cuda
