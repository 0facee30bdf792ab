// The small kernels on either side of the time loop.
#pragma once

#include "rnn/sm80/kernels/arithmetic.cuh"

namespace keel::rnn::sm80 {

// Encodes the weights, a block to a warp, and clears what the loop counts and sums in.
template <class Arithmetic>
KEEL_DEVICE void pack(const PackArguments& arguments) {
  using Element = Arithmetic::Element;
  const i64 thread = i64{blockIdx.x} * kThreads + threadIdx.x;
  const i64 threads = i64{gridDim.x} * kThreads;
  for (i64 i = thread; i < arguments.zero_count; i += threads) arguments.zeros[i] = 0;

  for (const PackingJob& job : arguments.jobs) {
    const int term_tiles = ceil_div(job.terms, kPatchSide);
    for (i64 index = thread / kWarpSize; index < job.block_count; index += threads / kWarpSize) {
      const i64 tile = index / job.gates;
      const auto* gate =
          static_cast<const Element*>(job.source) + index % job.gates * job.gate_stride;
      Patch block;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const i64 unit = tile / term_tiles * kPatchSide + unit_of_weights(i / 4, lane_index() / 4);
        const i64 term = tile % term_tiles * kPatchSide + lane_index() % 4 * 4 + i % 4;
        block.values[i / 4][i % 4] =
            unit < job.units && term < job.terms
                ? static_cast<float>(gate[unit * job.unit_stride + term * job.term_stride])
                : 0;
      }
      Arithmetic::encode_weights(Stored<Element, true>::of(block))
          .write(Arithmetic::Operand::address(job.blocks, index));
    }
  }
}

// Adds up the tiles of rows, a column to a warp.
template <class Element>
KEEL_DEVICE void finish_biases(const BiasArguments& arguments) {
  const i64 hidden = arguments.hidden;
  const i64 columns = ceil_div(hidden, kPatchSide) * kSavedGates * kPatchSide;
  const i64 column = i64{blockIdx.x} * kWarps + warp_index();
  float sum = 0;
  for (int tile = lane_index(); tile < arguments.row_tiles; tile += kWarpSize) {
    sum += arguments.sums[tile * columns + column];
  }
  sum = sum_lanes<kWarpSize>(sum);

  const i64 unit = column / (kSavedGates * kPatchSide) * kPatchSide + column % kPatchSide;
  if (lane_index() != 0 || unit >= hidden) return;
  const auto put = [&](void* bias, int gate) {
    if (bias != nullptr) static_cast<Element*>(bias)[gate * hidden + unit] = round_to<Element>(sum);
  };
  const int gate = column / kPatchSide % kSavedGates;
  if (!arguments.is_gru || gate != 3) put(arguments.input_bias, gate);
  if (!arguments.is_gru || gate < 2) put(arguments.hidden_bias, gate);
  if (arguments.is_gru && gate == 3) put(arguments.hidden_bias, 2);
}

}  // namespace keel::rnn::sm80
