// The kernel that runs after the backward one, with a block for each tile of queries and a warp for
// each strip. It scales and rounds dQ, and puts it in order. No program changes it.
#pragma once

#include "attention/cuda/kernels/strips.cuh"
#include "attention/sm90/kernels/query_scratch.cuh"

namespace keel::attention::sm90 {

template <class Operands, bool kPacked, int kPeriod>
KEEL_DEVICE void finish_backward(const SupportArguments& arguments, u32 item) {
  constexpr int kWidth = Operands::kQkWidth;
  const SupportStrip<kPacked, kPeriod> strip(arguments.call, item);
  if (strip.rows.count <= 0) return;
  const ScratchOfTile<kPacked, kPeriod, kWidth> scratch(
      arguments.scratch, arguments.call.program, strip.sequence, strip.rows.head, strip.tile_query);
  const Visitors visitors = scratch.statistics().visitors;
  if (visitors == Visitors::kOne) return;

  auto d_query = visitors == Visitors::kNone ? Accumulator<kWidth>{}
                                             : read_chunks<kWidth>(scratch.sums(warp_index()));
  const float scale = poisoned<kPacked>(arguments.gradient_scale, strip.sequence);
  d_query.scale_rows(scale, scale);
  store_strip<typename Operands::Element, kPeriod>(arguments.d_query, strip.rows, 0, d_query);
}

}  // namespace keel::attention::sm90
