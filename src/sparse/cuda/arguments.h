// What the host and the kernels of every GPU agree on. NVRTC compiles this too, so it uses no
// standard header.
#pragma once

#include "device/fault.h"

namespace keel::sparse::cuda {

inline constexpr int kStepColumns = 128;  // The positions are stored step by step,
inline constexpr int kSlabRows = 64;      // for a multiple of this many rows.
inline constexpr int kChunkBytes = 16;    // The widest access, and one row's positions in a step.
inline constexpr int kPackingThreads = 256;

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

struct QuantizeArguments {
  Matrix input;
  unsigned char* quantized;
  float* scale;
  int columns;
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

struct CopyArguments {
  Matrix from, to;
  int columns;
};

}  // namespace keel::sparse::cuda
