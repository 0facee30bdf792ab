// Rotary position embedding: turns pairs of each head's features by the angles of their token.
//
// Wrong arguments throw std::invalid_argument. So do wrong values inside the tensors: on the CPU at
// the call, before anything is written, and on a GPU later, as keel/check.h describes. There a
// token whose position is outside the tables becomes NaN.
#pragma once

#include <cstdint>
#include <optional>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::rotary {

struct Inputs {
  // [batch, tokens, heads, head_dim], or with `cu_seq` [tokens, heads, head_dim].
  TensorView x;
  // [positions, pairs], of one float dtype. Only the first 2 * pairs features are turned.
  TensorView cos;
  TensorView sin;
  // A sequence's first token is at `offset`, plus its entry in `offsets`: int32 or int64 [batch].
  int64_t offset = 0;
  std::optional<TensorView> offsets{};
  // int32 or int64 [batch + 1]: 0, and then the end of each sequence. Later tokens are not turned.
  std::optional<TensorView> cu_seq{};
  std::optional<int64_t> turned_heads{};  // How many of the first heads are turned, if not all.
  bool interleaved = false;  // Pairs feature 2i with 2i + 1, instead of i with pairs + i.
  bool conjugate = false;    // Turns the other way, which is also the gradient.
  bool advances = true;      // Otherwise all of a sequence's tokens are at its first position.
};

// `output` is like `x`. It either is `x`, or does not overlap it. The arithmetic is in float32.
void rotate(const Inputs& inputs, const TensorView& output, const Context& context);

}  // namespace keel::rotary
