// How the resident loop cuts up a layer. The planner, the kernels and the tests all read this.
#pragma once

#include "rnn/cuda/arguments.h"

namespace keel::rnn::cuda::resident {

// An instruction multiplies a tile of 16 lines of weights by the operands of 8 sequences. Terms
// come in chunks of 16 words, which are one load of shared memory and two instructions.
inline constexpr int kTileLines = 16;
inline constexpr int kTileRows = 8;
inline constexpr int kChunkWords = 16;

// A group of thread blocks takes `rows` sequences through time, and each block owns all the
// gates of `units` units. Going forward, the lines of a block's weights are its gates and the terms
// are all the units. Going backward, it is the other way round.
struct Tiling {
  bool is_forward;
  int element_bytes;
  int gates;
  int hidden;
  int units;
  int rows;
  int splits;  // Warps that share the terms of a line.

  static constexpr int parts(int count, int size) { return (count + size - 1) / size; }

  constexpr int slices() const { return parts(hidden, units); }
  constexpr int all_units() const { return slices() * units; }
  constexpr int lines() const { return is_forward ? gates * units : all_units(); }
  constexpr int terms() const { return is_forward ? all_units() : gates * units; }

  // A warp's share of the weights.
  constexpr int warp_tiles() const { return parts(parts(lines(), kTileLines), kWarps / splits); }
  constexpr int warp_chunks() const {
    return parts(parts(terms() * element_bytes, 4 * kChunkWords), splits);
  }
  constexpr int weight_registers() const {
    return warp_tiles() * warp_chunks() * kTileLines * kChunkWords / 32;
  }

  // A thread takes one strip of this many units.
  constexpr int width() const { return parts(rows * units, kThreads); }
  constexpr int strips() const { return rows * units / width(); }

  // In words. Each spreads a warp's access over all the banks.
  constexpr int operand_pitch() const { return (warp_chunks() * splits | 1) * kChunkWords; }
  constexpr int sum_pitch() const { return parts(lines(), kTileLines) * kTileLines + 4; }

  // Going backward, the sums of several slices go to their owners through L2.
  constexpr bool keeps_sums() const { return is_forward || slices() == 1; }
  constexpr int sum_words() const {
    const int for_products = keeps_sums() ? splits * rows * sum_pitch() : 0;
    const int for_biases = is_forward ? 0 : rows * units * 4;
    return for_products > for_biases ? for_products : for_biases;
  }
  constexpr int shared_bytes() const { return 4 * (rows * operand_pitch() + sum_words()); }

  // What each block reads from L2 in a turn, and what a group writes.
  constexpr int sources() const { return slices() * splits; }
  constexpr int received_words() const {
    return slices() == 1 ? 0 : is_forward ? rows * all_units() : sources() * rows * units;
  }
  constexpr int sent_words() const { return received_words() * (is_forward ? 1 : slices()); }
};

template <class PassTensors>
struct Arguments : PassTensors {
  const void* weights;
  unsigned* mail;    // [2][group][sent_words], zeros at first.
  float* bias_sums;  // [group][slot][hidden], if wanted.
};

}  // namespace keel::rnn::cuda::resident
