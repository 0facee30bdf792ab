#include "attention/cuda/variant.h"

namespace keel::attention::cuda {
namespace {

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

Variant variant_of(const Problem& problem, Pass pass, const Operands& operands) {
  const Program& program = *problem.program;
  return {.pass = pass,
          .operands = operands,
          .blocks = alignment_of(problem),
          .packed = problem.is_packed(),
          .paged = problem.keys.page_table.has_value(),
          // The greatest product is the greatest score only under a positive scale.
          .unmodified = program.graph[program.score].op == Op::kScore && problem.inputs.scale > 0,
          .drops = problem.dropout.has_value(),
          .finds_max_scores = problem.writes_max_scores,
          .deterministic = problem.deterministic,
          .sums_exactly = problem.deterministic && !program.trainable_loads.empty()};
}

Problem backward_of(Problem problem) {
  problem.writes_max_scores = false;
  problem.deterministic = problem.inputs.expected_backward == ExpectedBackward::kDeterministic;
  return problem;
}

float gradient_scale(const Problem& problem) {
  const Node& slope = problem.program->graph[problem.program->slope];
  return problem.inputs.scale * (slope.op == Op::kConst ? static_cast<float>(slope.real) : 1);
}

bool masks_by(const Program& program, Dependence leaves) {
  return (program.graph.dependence[program.keep] & leaves) != 0;
}

bool reads(const Program& program, Dependence leaves) {
  return masks_by(program, leaves) || (program.graph.dependence[program.score] & leaves) != 0;
}

}  // namespace keel::attention::cuda
