// Which kernel serves a problem, and what else the planners share.
#pragma once

#include "attention/cuda/arguments.h"
#include "attention/problem.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

enum class Pass { kForward, kBackward, kClassify, kDecode, kPlainDecode };

// All that a kernel is compiled for besides its program.
struct Variant {
  Pass pass = Pass::kForward;
  DType dtype = DType::kBFloat16;
  // 64, 128 or 256, or any width in float32. Smaller heads are padded with zeros.
  int head_dim = 0;
  Blocks blocks = Blocks::kNone;
  bool keeps_score = false;
  bool drops = false;
  bool finds_max_scores = false;
  bool takes_turns = false;
  bool sums_exactly = false;  // The gradients of captures.
  // The shape of Hopper's tiles.
  int period = 1;  // They take every so many queries and keys.
  bool halves_keys = false;

  auto operator<=>(const Variant&) const = default;
};

// 64, 128 or 256.
int padded_head_dim(const Shape& shape);

// For 16-bit elements.
Variant variant_of(const Problem& problem, Pass pass);

// The backward pass that the caller has announced with a forward one.
Problem sequel_of(Problem problem);

// With no heads the keys are unused, just as when each key head has one head with no queries.
Problem with_some_heads(Problem problem);

// The scale, times the modification's slope if that is a constant.
float gradient_scale(const Problem& problem);

// How many key heads can be swept at once, if their tiles share `bytes` for each.
int64_t key_heads_in_l2(int64_t bytes, const runtime::DeviceInfo& device);

}  // namespace keel::attention::cuda
