// What the host and the kernels of every GPU agree on. NVRTC compiles this too, so it uses no
// standard header.
#pragma once

#include "device/fault.h"

namespace keel::sparse::cuda {

inline constexpr int kStepColumns = 128;  // The positions are stored step by step,
inline constexpr int kSlabRows = 64;      // for a multiple of this many rows.
inline constexpr int kChunkBytes = 16;    // The widest access, and one row's positions in a step.
inline constexpr int kPackingThreads = 256;
inline constexpr int kPatternRows = kPackingThreads / kChunkBytes;  // In a block.

struct Matrix {
  void* data;
  long long row_stride;
  long long column_stride;
};

struct Vector {
  const void* data;
  long long stride;
};

// The dtype of a bias or an output, where it does not merit a kernel of its own.
enum class Format { kNone, kFloat32, kFloat16, kBFloat16 };

// What turns sums into outputs.
struct Scaling {
  Vector input_scale, weight_scale, bias;
  Format bias_format;
};

// Tokens of one group. The tile stops at `end`, where the group does.
struct alignas(16) TokenTile {
  int first;
  int end;
  int group;
};

// The tiles of a grouped product, as an earlier kernel has listed them. Null for a plain product.
struct TileList {
  TokenTile* tiles;
  int* count;
};

struct GroupArguments {
  Vector offsets;
  TileList list;
  void* output;
  long long output_bytes;
  int groups;
  int tokens;
  int tile_tokens;
  device::FaultLog faults;
};

// How a row to be quantised comes from a row of the input.
enum class RowForm {
  kWhole,
  kGated,  // silu(the first half) * the second half
  kKept,   // The two of each four that `meta` has positions for.
};

struct QuantizeArguments {
  Matrix input;
  const int* sources;         // The input's row for each row of the result, or null for the same.
  const unsigned char* meta;  // Contiguous. Only for `RowForm::kKept`.
  unsigned char* quantized;
  float* scale;
  int columns;
  int input_columns;  // Of each half, for `RowForm::kGated`.
};

struct PatternArguments {
  Matrix weight;
  const unsigned char* meta;
  void* output;
  int rows;
  int columns;
  bool aligned;  // The rows of the weight and the output are whole runs of eight, and aligned.
};

// For both compress and decompress.
struct PackingArguments {
  Matrix weight, values, meta;
  unsigned long long* fault;  // May be null. Starts with all bits set.
  int rows;
  int columns;
  bool aligned;  // The weight's rows are whole 16-byte chunks.
};

struct WidthArguments {
  Matrix values, meta;
  int rows;
  int columns;
  device::FaultLog faults;
};

inline constexpr int kRouteThreads = 1024;
inline constexpr int kMixThreads = 128;

// The experts that each token chose.
struct Choices {
  const long long* data;
  int top_k;
  int experts;
};

struct RouteArguments {
  Choices choices;
  int *offsets, *sources, *places;
  int rows;
  device::FaultLog faults;
};

struct MixArguments {
  Choices choices;
  const void* weights;
  const int* places;
  const void* rows;
  void* output;
  int features;
};

struct CopyArguments {
  Matrix from, to;
  int columns;
};

}  // namespace keel::sparse::cuda
