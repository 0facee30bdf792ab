// How the Hopper loops lay out their operands. The planner, the kernels and the tests all read
// this.
#pragma once

#include "rnn/cuda/arguments.h"

namespace keel::rnn::sm90 {

inline constexpr int kGroupRows = 64;  // Of a warpgroup's product.
inline constexpr int kMostRows = 2 * kGroupRows;
inline constexpr int kThreads = 3 * 128;  // Two warpgroups multiply, and the third loads.
inline constexpr int kStripWidth = 4;

// A panel is 128 bytes of terms from each of a tile's lines. Global memory holds it just as wgmma
// reads it from shared memory, so one bulk copy moves it.
inline constexpr int kLineBytes = 128;

// The swizzle: the index of a 16-byte chunk is XORed with the last three bits of its line.
constexpr int offset_in_panel(int line, int byte) {
  return line * kLineBytes + (byte ^ (line % 8 * 16));
}

// In a matrix of [tiles][panels][lines of a tile].
constexpr long long offset_in_panels(int line, int byte, int tile_lines, int panels) {
  const long long panel = static_cast<long long>(line / tile_lines) * panels + byte / kLineBytes;
  return panel * tile_lines * kLineBytes + offset_in_panel(line % tile_lines, byte % kLineBytes);
}

constexpr int stages_for(int columns) {
  return 224 * 1024 / ((kMostRows + columns) * kLineBytes);  // 3 KiB are left for the barriers.
}

constexpr int shared_bytes_for(int columns) {
  return stages_for(columns) * (kMostRows + columns) * kLineBytes + 1024;
}

// The weights as tiles of panels.
struct Packing {
  int tiles;
  int units;        // Of a tile. Going forward, it has a line for each of their gates.
  int panels;       // Of all the terms.
  int gate_stride;  // Going backward, the terms are the gates' units, this far apart.
};

// A cluster of `splits` thread blocks takes a tile of sequences and units, and shares its terms.
struct Tiling : Packing {
  int rows;
  int splits;
};

template <class PassTensors>
struct Arguments : PassTensors {
  cuda::Turn turn;
  Tiling tiling;
  bool multiplies;
  const char* weights;
  const char* operands;
  char* next_operands;
};

struct PackArguments {
  const void* weights;  // [gates, hidden, hidden]
  char* panels;
  Packing packing;
  int gates;
  int hidden;
};

inline constexpr int kPackedSide = 64;  // Of the square that a thread block packs.

}  // namespace keel::rnn::sm90
