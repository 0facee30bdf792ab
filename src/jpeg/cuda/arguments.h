// What the host tells the kernels. NVRTC compiles this too, so it includes no library.
//
// A batch lives in one allocation, the arena. Descriptors refer to its parts by offset, so that
// they can be written before it exists.
#pragma once

#include "jpeg/huffman/symbol.h"

namespace keel::jpeg::cuda {

template <class T>
struct Offset {
  long long bytes;

  T* in(unsigned char* arena) const { return reinterpret_cast<T*>(arena + bytes); }
  constexpr Offset operator+(long long items) const {
    return {bytes + items * static_cast<long long>(sizeof(T))};
  }
};

inline constexpr int kMaxComponents = 4;

// The data between two restart markers, cut into pieces of equal size. A list ends with one more
// entry than there are intervals.
struct Interval {
  unsigned first_bit;
  unsigned first_piece;
};

// Where a block's AC coefficients start in the stream, and its DC coefficient.
struct alignas(8) BlockStart {
  unsigned bit;
  int dc;
};

// What a tile of pieces tells the next. It starts out zero.
struct Mailbox {
  unsigned long long exit;
  unsigned long long blocks;
  unsigned long long dc_sums;
};

// The index kernel's form of a pair of tables. A group's entry covers several symbols.
struct SkimTables : LookupPair {
  unsigned short dc_groups[1 << kRootBits];
  unsigned short ac_groups[1 << kRootBits];
};

// The reader fetches words ahead of a symbol, which itself may end past the data.
inline constexpr int kStreamPadding = 32;

// A pattern has two bits for each slot, which is a block's place in its MCU.
constexpr unsigned pick(unsigned pattern, unsigned slot) { return (pattern >> (2 * slot)) % 4; }

struct ScanWork {
  unsigned first_task;
  unsigned image;
  Offset<unsigned> stream;  // Without stuffing or markers.
  Offset<LookupPair> tables;
  Offset<Interval> intervals;
  // For each piece, the bit at which an MCU probably starts, at or shortly before the piece. Zero
  // is no hint.
  Offset<unsigned> hints;
  Offset<BlockStart> starts;
  bool has_hints;
  bool may_be_flat;  // In some part. Looking for flat MCUs would slow other scans down.
  unsigned table_count;
  unsigned interval_count;
  unsigned piece_count;
  unsigned blocks;
  unsigned blocks_per_interval;
  unsigned blocks_per_mcu;
  unsigned table_pattern;
  unsigned component_pattern;
};

// One component's samples, before upsampling. Only the blocks that the image needs are in memory.
struct Plane {
  Offset<unsigned char> samples;  // Where the first of the whole component would be.
  int width;
  int height;
  int pitch;
};

// The blocks of a plane that are in memory.
struct BlockWork {
  unsigned first_task;
  Plane plane;
  unsigned first_row;
  unsigned first_column;
  unsigned count;
  unsigned short quantization[kCoefficients];  // In zigzag order.
};

// Blocks of a sequential file, which are read from its stream.
struct StreamWork : BlockWork {
  unsigned image;
  Offset<unsigned> stream;
  Offset<LookupPair> tables;
  Offset<BlockStart> starts;  // At the component's first block.
  int mcu_columns;
  int blocks_per_mcu;
  int horizontal;  // The component's blocks in an MCU.
  int vertical;
};

// Blocks of a progressive file, which the host has decoded.
struct CoefficientWork : BlockWork {
  Offset<short> coefficients;  // In zigzag order.
};

struct Upsampling {
  int horizontal;
  int vertical;
  bool smooth;  // The triangle filter. Otherwise samples are repeated.
};

struct Conversion {
  int components;  // The first so many make the image. A fourth is black.
  int channels;
  bool has_chroma;  // The first three are YCbCr.
};

struct alignas(16) ImageWork {
  unsigned first_task;
  Conversion conversion;
  // The file's pixels that make the image. `left` is a multiple of kRunPixels.
  int left;
  int top;
  int width;
  int height;
  Plane planes[kMaxComponents];
  Upsampling upsampling[kMaxComponents];
  // Their pixel (x, y) of the first channel goes to origin + x * x_step + y * y_step.
  unsigned char* origin;
  long long x_step;
  long long y_step;
};

// A task is the work of one thread block.
inline constexpr int kPiecesPerTask = 256;
inline constexpr int kBlocksPerTask = 128;
inline constexpr int kColorThreads = 256;
inline constexpr int kRunPixels = 8;
inline constexpr int kRunsPerTask = 4 * kColorThreads;

template <class T>
struct List {
  Offset<T> items;
  unsigned count;
};

struct Arguments {
  unsigned char* arena;
  List<ScanWork> scans;
  List<StreamWork> stream_planes;
  List<CoefficientWork> coefficient_planes;
  List<ImageWork> images;
  Offset<unsigned> next_tile;
  Offset<Mailbox> mailboxes;
  Offset<unsigned char> damaged;  // A flag for each image.
  unsigned piece_bits;
};

}  // namespace keel::jpeg::cuda
