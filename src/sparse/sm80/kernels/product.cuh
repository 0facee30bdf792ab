// A warp's product of 16 features by 8 tokens over a span of 64 columns, by each method: how its
// operands come out of a stage, and how they are multiplied.
#pragma once

#include "device/sparse_mma.cuh"
#include "sparse/sm80/kernels/stage.cuh"

namespace keel::sparse::sm80 {

template <class Weight, class Input, Method kMethod>
struct Product {
  static constexpr int kParts = 1;  // Instructions for a span.
  static constexpr float kUnit = 1;

  uint4 values;
  u32 positions;

  template <class Stage>
  KEEL_DEVICE void load_weights(const Stage& stage, u32 first_feature, u32 span) {
    values = stage.load_values(first_feature, span);
    positions =
        without_zero_nibbles(stage.load_positions(first_feature + lane_index() % 2 * 8, span));
  }

  template <class Stage>
  KEEL_DEVICE static uint4 load_input(const Stage& stage, u32 first_token, u32 span, int /*part*/) {
    return stage.load_input(first_token, 4 * span);
  }

  KEEL_DEVICE void add_to(float (&sums)[4], uint4 input, int /*part*/) const {
    if constexpr (kMethod == Method::kFloat8) {
      sparse_mma_float8<Weight, Input>(sums, values, input, positions);
    } else {
      float recent[4] = {};
      sparse_mma_float8<Weight, Input>(recent, values, input, positions);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += recent[i];
    }
  }
};

template <class Weight, class Input, Method kMethod>
  requires(kMethod == Method::kWidened || kMethod == Method::kWidenedAhead)
struct Product<Weight, Input, kMethod> {
  static constexpr int kParts = kSpanColumns / kRunColumns;
  static constexpr float kUnit = Weight::kWideUnit * Input::kWideUnit;

  uint4 values[kParts];
  u32 positions;

  template <class Stage>
  KEEL_DEVICE void load_weights(const Stage& stage, u32 first_feature, u32 span) {
    const uint4 codes = stage.load_values(first_feature, span);
    values[0] = widen_values<Weight>(codes.x, codes.y);
    values[1] = widen_values<Weight>(codes.z, codes.w);
    positions = without_zero_nibbles(
        alternate_nibbles(stage.load_positions(first_feature, span),
                          stage.load_positions(first_feature + 8, span), lane_index() % 2));
  }

  template <class Stage>
  KEEL_DEVICE static uint4 load_input(const Stage& stage, u32 first_token, u32 span, int part) {
    const u32 run = span * kParts + part;
    if constexpr (kMethod == Method::kWidenedAhead) {
      return stage.load_input(first_token, 4 * run);
    } else {
      return widen_input<Input>(stage.load_input_groups(first_token, 2 * run),
                                stage.load_input_groups(first_token, 2 * run + 1),
                                lane_index() % 2);
    }
  }

  KEEL_DEVICE void add_to(float (&sums)[4], uint4 input, int part) const {
    if (part == 0) {
      sparse_mma_float16<0>(sums, values[0], input, positions);
    } else {
      sparse_mma_float16<1>(sums, values[1], input, positions);
    }
  }
};

}  // namespace keel::sparse::sm80
