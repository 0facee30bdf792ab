// Which of a thread's pairs dropout keeps.
#pragma once

#include "attention/cuda/kernels/tables.cuh"
#include "attention/dropout.h"

namespace keel::attention::cuda {

// Bit i stands for element i of an Accumulator<kColumns> whose first element is the pair `first`.
template <int kColumns, bool kRowsAreKeys>
KEEL_DEVICE u64 kept_by_dropout(const DropoutArguments& dropout, const Position& first) {
  const DropoutSeed seed{u32(__ldg(dropout.seed)), u32(__ldg(dropout.seed + 1))};
  u64 kept = 0;
#pragma unroll 2
  for (int group = 0; group < ceil_div(kColumns, 16); ++group) {
    u32 bits = 0;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int column = 16 * group + odd;
      const Draw draw =
          draw_for(seed, first.batch, first.head, first.query + (kRowsAreKeys ? column : 0),
                   first.key + (kRowsAreKeys ? 0 : column));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 down = i % 2 * kDrawStep;
        const u32 across = i / 2 * kDrawStep;
        const int word = kRowsAreKeys ? word_of(across, down) : word_of(down, across);
        bits |= draw.words[word] >= dropout.rule.threshold ? 1U << (odd + 2 * i) : 0;
      }
    }
    kept |= u64{bits} << (8 * group);
  }
  // Eight columns are either half of a group.
  const bool is_second_half = ((kRowsAreKeys ? first.query : first.key) & kDrawStep) != 0;
  return kColumns == kDrawStep && is_second_half ? kept >> 4 : kept;
}

template <int kColumns>
KEEL_DEVICE void drop(Accumulator<kColumns>& values, u64 kept, float scale = 1) {
#pragma unroll
  for (int i = 0; i < values.kSize; ++i) values[i] = (kept >> i & 1) != 0 ? values[i] * scale : 0;
}

}  // namespace keel::attention::cuda
