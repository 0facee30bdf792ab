// A validated call, as the back ends receive it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "attention/compiler/program.h"
#include "attention/dropout.h"
#include "keel/attention.h"

namespace keel::attention {

// Each extent is below 2^31. A back end takes any that is zero.
struct Shape {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;

  int64_t group() const { return heads / key_heads; }  // Heads for each key head.
};

struct Problem {
  Inputs inputs;  // Captures that the program loads from are not empty, unless no pair exists.
  Shape shape;
  std::shared_ptr<const Program> program;
  std::optional<DropoutRule> dropout{};  // Set if and only if `inputs.dropout` is.
  bool writes_max_scores = false;        // Only in the forward pass.
  bool deterministic = false;            // Only in the backward pass.
};

// A call of classify_blocks. The program is compiled without a block mask.
struct MaskProblem {
  std::span<const TensorView> captures;
  int64_t queries = 0;
  int64_t keys = 0;
  BlockMask blocks;
  std::shared_ptr<const Program> program;
};

}  // namespace keel::attention
