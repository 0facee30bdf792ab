// How the Hopper loop for large batches cuts up a layer.
#pragma once

#include "rnn/sm90/arguments.h"

namespace keel::rnn::sm90 {

// The cell's threads take a piece at a time, a strip each: this many sequences by this many units.
inline constexpr int kPieceSide = 32;
inline constexpr int kCellWarps = kPieceSide * kPieceSide / kStripWidth / 32;
inline constexpr int kRowsThreads =
    4 * 128;  // Two warpgroups for the cell, and one each to multiply and to load.

struct RowsTiling {
  bool is_forward;
  int element_bytes;
  int gates;
  int hidden;

  // With padding, to whole panels and to whole lines of a warpgroup's product.
  constexpr int units() const { return (hidden + kGroupRows - 1) / kGroupRows * kGroupRows; }
  constexpr int pieces() const { return units() / kPieceSide; }
  constexpr int unit_panels() const { return units() * element_bytes / kLineBytes; }

  // A stage is one panel of a tile of the weights. Going forward, a tile is a piece's gates.
  constexpr int tile_units() const {
    return is_forward ? kPieceSide : units() % 128 == 0 ? 128 : kGroupRows;
  }
  constexpr int tiles() const { return units() / tile_units(); }
  constexpr int tile_lines() const { return tile_units() * (is_forward ? gates : 1); }
  constexpr int stage_lines() const {
    return (tile_lines() + kGroupRows - 1) / kGroupRows * kGroupRows;
  }
  constexpr int panels() const { return unit_panels() * (is_forward ? 1 : gates); }

  // The panel that a turn multiplies `i`-th. Going backward, it follows the units as they come.
  constexpr unsigned panel_at(unsigned i) const {
    if (is_forward) return i;
    return i % tiles() * panels() + i / tiles() % gates * unit_panels() + i / tiles() / gates;
  }

  // The two buffers of operands hold whole states going forward, and going backward a panel of each
  // gate. It is the other way round with the sums.
  constexpr int operand_panels() const { return is_forward ? unit_panels() : gates; }
  constexpr int sum_buffers() const { return is_forward ? 2 : 1; }
  constexpr int sum_pitch() const { return (is_forward ? stage_lines() : units()) + 4; }

  // The biases going forward, and each warp's sums of their gradients going backward.
  constexpr int bias_rows() const { return is_forward ? 1 : kCellWarps; }

  constexpr int other_bytes() const {
    return 2 * operand_panels() * kPieceSide * kLineBytes +
           4 * (kPieceSide * (sum_buffers() * sum_pitch() + units()) + bias_rows() * 4 * units()) +
           512;  // For the barriers.
  }
  constexpr int stages() const {
    const int fitting = (227 * 1024 - other_bytes()) / (stage_lines() * kLineBytes);
    return fitting < 16 ? fitting : 16;
  }
  constexpr int shared_bytes() const {
    return (stages() * stage_lines() * kLineBytes + other_bytes() + 1023) / 1024 * 1024;
  }
};

template <class PassTensors>
struct RowsArguments : PassTensors {
  const char* weights;
  float* bias_sums;  // [thread block][slot][hidden], if wanted.
};

}  // namespace keel::rnn::sm90
