// Which kernel serves a problem, and what else the planners share.
#pragma once

#include "attention/cuda/arguments.h"
#include "attention/cuda/operands.h"
#include "attention/problem.h"

namespace keel::attention::cuda {

enum class Pass { kForward, kBackward, kClassify, kDecode, kPlainDecode, kLatentDecode, kAudit };

// What a tile's windows of the tables of values may take, where shared memory is not short.
inline constexpr int kWindowBytes = 6 * 1024;

// All that a kernel is compiled for besides its program.
struct Variant {
  Pass pass = Pass::kForward;
  Operands operands{};
  Blocks blocks = Blocks::kNone;
  bool packed = false;
  bool paged = false;
  bool unmodified = false;
  bool drops = false;
  bool finds_max_scores = false;
  bool deterministic = false;
  bool sums_exactly = false;  // The gradients of captures.
  int window_bytes = kWindowBytes;
  // The rest is for Hopper's tiles.
  int tiling = 0;        // A row of the pass's table.
  int alternative = -1;  // Unless it is -1, this row of the alternatives takes its place.
  int period = 1;        // They take every so many queries and keys.
  int heads = 1;         // As in TileShape.
  bool halves_keys = false;
  int page_box_rows = 0;
  bool eight_bit = false;

  auto operator<=>(const Variant&) const = default;
};

Variant variant_of(const Problem& problem, Pass pass, const Operands& operands);

// The backward pass that the caller has announced with a forward one.
Problem backward_of(Problem problem);

// The scale, times the modification's slope if that is a constant.
float gradient_scale(const Problem& problem);

// Whether the mask, or else the score, depends on any of `leaves`.
bool masks_by(const Program& program, Dependence leaves);
bool reads(const Program& program, Dependence leaves);

}  // namespace keel::attention::cuda
