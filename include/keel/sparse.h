// Linear layers whose weights are FP8 and 2:4 sparse. docs/reference/sparse.md has the layout.
//
// Wrong arguments throw std::invalid_argument. Inputs may have any strides. Outputs are allocated
// by the caller, and are contiguous.
#pragma once

#include <cstdint>
#include <optional>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::sparse {

// A weight of [out_features, in_features], in torchao's layout.
struct PackedWeight {
  TensorView values;  // FP8 [out_features, round_up(in_features, 32) / 2]
  TensorView meta;    // uint8 [round_up(out_features, 64), round_up(in_features, 128) / 8]
};

// For each row of a float32, bfloat16 or float16 matrix, in float32 arithmetic:
//   scale = max(max |x| / the format's largest value, 2^-126), where NaN propagates
//   quantized = x * (1 / scale), rounded to nearest even and saturated; NaN becomes 0x7f
void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context);

inline constexpr int64_t kNoFault = -1;

// Zeros of either sign are pruned. An all-zero group, and all padding, is written as zero bytes and
// a zero nibble. A group with more than two values keeps its first two; `fault`, one int64 on the
// weight's device, then gets row * in_features + column of the first such group, else kNoFault.
void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context);

// `weight` sets in_features. A zero nibble reads as positions 0 and 1, here and in scaled_linear.
void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context);

// Copies a float32, bfloat16 or float16 weight, with zeros wherever `meta` has no position.
void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context);

struct Linear {
  TensorView input;        // FP8 [tokens, in_features]
  TensorView input_scale;  // float32 [tokens]
  PackedWeight weight;
  TensorView weight_scale;         // float32 [out_features]
  std::optional<TensorView> bias;  // float32, bfloat16 or float16 [out_features]
  bool fast_accum = false;  // Lets a GPU keep its tensor cores' short accumulator throughout.
  // int32 [groups], for a grouped product: where each group's tokens end, the last at `tokens`.
  // The weight, its scale and the bias then hold one group's out_features after another, and
  // out_features is a multiple of 8.
  std::optional<TensorView> offsets{};
};

// output = (input weight^T * weight_scale) * input_scale + bias, as float32, bfloat16 or float16
// [tokens, out_features].
void scaled_linear(const Linear& linear, const TensorView& output, const Context& context);

}  // namespace keel::sparse
