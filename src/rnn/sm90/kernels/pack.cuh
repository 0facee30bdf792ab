// Writes the recurrent weights as panels, with zeros for padding.
//
// Going forward, a tile's lines are its units gate by gate, and the terms are the hidden state.
// Going backward, the lines are the hidden state, and the terms are the units gate by gate.
#pragma once

#include "rnn/cuda/kernels/strip.cuh"
#include "rnn/sm90/arguments.h"
#include "rnn/sm90/kernels/product.cuh"

namespace keel::rnn::sm90 {

// A thread block takes a square of 64 lines and 64 terms, which it can transpose.
template <class Element, bool kIsForward, bool kAligned>
KEEL_DEVICE void pack(const PackArguments& arguments) {
  using Loaded = cuda::Stored<Element, kStripWidth, kAligned>;
  constexpr int kStrips = kPackedSide / kStripWidth;
  constexpr int kRowsAtOnce = cuda::kThreads / kStrips;
  constexpr int kTrips = kPackedSide / kRowsAtOnce;
  __shared__ float square[kPackedSide][kPackedSide + 1];

  const Packing& packing = arguments.packing;
  const int hidden = arguments.hidden;
  const int tile_lines = packing.units * (kIsForward ? arguments.gates : 1);
  const int lines = packing.tiles * tile_lines;
  const int terms = packing.panels * kLineBytes / sizeof(Element);
  const int first_line = blockIdx.x / ceil_div(terms, kPackedSide) * kPackedSide;
  const int first_term = blockIdx.x % ceil_div(terms, kPackedSide) * kPackedSide;
  const int across = threadIdx.x % kStrips * kStripWidth;

  Loaded loaded[kTrips];
#pragma unroll
  for (int i = 0; i < kTrips; ++i) {
    const int row =
        (kIsForward ? first_line : first_term) + threadIdx.x / kStrips + i * kRowsAtOnce;
    const int column = (kIsForward ? first_term : first_line) + across;
    const int gate = kIsForward ? row % tile_lines / packing.units : row / packing.gate_stride;
    const int unit = kIsForward ? row / tile_lines * packing.units + row % packing.units
                                : row % packing.gate_stride;
    const auto* from = static_cast<const Element*>(arguments.weights) +
                       (i64{gate} * hidden + unit) * hidden + column;
    loaded[i] = Loaded::load(from, gate < arguments.gates && unit < hidden ? hidden - column : 0);
  }
  if constexpr (!kIsForward) {
#pragma unroll
    for (int i = 0; i < kTrips * kStripWidth; ++i) {
      square[across + i % kStripWidth][threadIdx.x / kStrips + i / kStripWidth * kRowsAtOnce] =
          loaded[i / kStripWidth].widened()[i % kStripWidth];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kTrips; ++i) {
    const int down = threadIdx.x / kStrips + i * kRowsAtOnce;
    auto strip = loaded[i].widened();
#pragma unroll
    for (int j = 0; j < kStripWidth && !kIsForward; ++j) strip[j] = square[down][across + j];
    if (first_line + down >= lines || first_term + across >= terms) continue;
    const int byte = (first_term + across) * sizeof(Element);
    write_terms<Element>(
        arguments.panels + offset_in_panels(first_line + down, byte, tile_lines, packing.panels),
        strip.values);
  }
}

}  // namespace keel::rnn::sm90
