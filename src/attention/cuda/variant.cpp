#include "attention/cuda/variant.h"

#include <algorithm>
#include <bit>

namespace keel::attention::cuda {
namespace {

constexpr int kSmallHeadDim = 64;

// Each half of L2 keeps its own copy of what its multiprocessors read, and streamed tiles need
// room.
constexpr int kL2Fraction = 3;

Blocks alignment_of(const Problem& problem) {
  const std::optional<BlockMask>& mask = problem.inputs.block_mask;
  if (!mask) return Blocks::kNone;
  const auto holds_tiles = [](int64_t block, int64_t length) {
    return block % kWidestTile == 0 || block >= length;
  };
  return holds_tiles(mask->query_block, problem.shape.queries) &&
                 holds_tiles(mask->key_block, problem.shape.keys)
             ? Blocks::kWholeTiles
             : Blocks::kAnySize;
}

}  // namespace

int padded_head_dim(const Shape& shape) {
  const auto widest = static_cast<unsigned>(std::max(shape.head_dim, shape.value_dim));
  return std::max(static_cast<int>(std::bit_ceil(widest)), kSmallHeadDim);
}

Variant variant_of(const Problem& problem, Pass pass) {
  const Program& program = *problem.program;
  return {.pass = pass,
          .dtype = problem.inputs.query.dtype,
          .head_dim = padded_head_dim(problem.shape),
          .blocks = alignment_of(problem),
          // The greatest product is the greatest score only under a positive scale.
          .keeps_score = program.graph[program.score].op == Op::kScore && problem.inputs.scale > 0,
          .drops = problem.dropout.has_value(),
          .finds_max_scores = problem.writes_max_scores,
          .takes_turns = problem.deterministic,
          .sums_exactly = problem.deterministic && !program.trainable_loads.empty()};
}

Problem sequel_of(Problem problem) {
  problem.writes_max_scores = false;
  problem.deterministic = problem.inputs.sequel == Sequel::kDeterministicBackward;
  return problem;
}

Problem with_some_heads(Problem problem) {
  if (problem.shape.heads == 0) {
    problem.shape.heads = problem.shape.key_heads;
    problem.shape.queries = 0;
  }
  return problem;
}

float gradient_scale(const Problem& problem) {
  const Node& slope = problem.program->graph[problem.program->slope];
  return problem.inputs.scale * (slope.op == Op::kConst ? slope.real : 1);
}

int64_t key_heads_in_l2(int64_t bytes, const runtime::DeviceInfo& device) {
  return std::max<int64_t>(device.l2_bytes / kL2Fraction / std::max<int64_t>(bytes, 1), 1);
}

}  // namespace keel::attention::cuda
