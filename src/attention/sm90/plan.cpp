#include "attention/sm90/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "attention/sm90/backend.h"
#include "attention/sm90/float32/arguments.h"
#include "attention/sm90/layout.h"
#include "base/arithmetic.h"
#include "base/dtype.h"

namespace keel::attention::sm90 {
namespace {

constexpr int kSmallHeadDim = 64;
constexpr int kHeadDimStep = 8;  // Rows of 16 bytes, as TMA needs.

// Positions, and counts of tiles, are 32-bit in the kernels. Addresses are 64-bit.
constexpr int64_t kMostPositions = int64_t{1} << 29;
constexpr int64_t kMostTiles = int64_t{1} << 30;

// Each half of L2 keeps its own copy of what its multiprocessors read, and streamed tiles need
// room.
constexpr int kL2Fraction = 3;

std::optional<std::string> why_not_run(const Program& program, int64_t queries, int64_t keys,
                                       const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_not_hopper(device)) return reason;
  if (std::max(queries, keys) > kMostPositions) {
    return fmt::format("lengths must be at most {}, got {} and {}", kMostPositions, queries, keys);
  }
  if (const int words = lay_out_essentials(program).words; words > kProgramWords) {
    return fmt::format(
        "the {} captured tensors need {} words of kernel arguments, and there are {}; stack some "
        "of them into one tensor",
        program.signature.captures.size(), words, kProgramWords);
  }
  return std::nullopt;
}

Blocks alignment_of(const Problem& problem) {
  const std::optional<BlockMask>& mask = problem.inputs.block_mask;
  if (!mask) return Blocks::kNone;
  const auto holds_tiles = [](int64_t block, int64_t length) {
    return block % kTileKeys == 0 || block >= length;
  };
  return holds_tiles(mask->query_block, problem.shape.queries) &&
                 holds_tiles(mask->key_block, problem.shape.keys)
             ? Blocks::kWholeTiles
             : Blocks::kAnySize;
}

Variant variant_of(const Problem& problem, Pass pass) {
  const Program& program = *problem.program;
  const auto widest =
      static_cast<unsigned>(std::max(problem.shape.head_dim, problem.shape.value_dim));
  if (problem.inputs.query.dtype == DType::kFloat32) {
    return {.pass = pass,
            .dtype = DType::kFloat32,
            .head_dim = float32::width_for(static_cast<int>(widest)),
            .blocks = alignment_of(problem),
            .drops = problem.dropout.has_value()};
  }
  return {.pass = pass,
          .dtype = problem.inputs.query.dtype,
          .head_dim = std::max(static_cast<int>(std::bit_ceil(widest)), kSmallHeadDim),
          .blocks = alignment_of(problem),
          // The greatest product is the greatest score only under a positive scale.
          .keeps_score = program.graph[program.score].op == Op::kScore && problem.inputs.scale > 0,
          .drops = problem.dropout.has_value(),
          .finds_max_scores = problem.writes_max_scores,
          .takes_turns = problem.deterministic};
}

// How many key heads can be swept at once, if their tiles share `bytes` for each.
int64_t key_heads_in_l2(int64_t bytes, const runtime::DeviceInfo& device) {
  return std::max<int64_t>(device.l2_bytes / kL2Fraction / std::max<int64_t>(bytes, 1), 1);
}

Plan plan_of(const Variant& variant, int64_t slices, int64_t tiles, int64_t slices_per_round,
             const runtime::DeviceInfo& device) {
  return {.variant = variant,
          .schedule = {.claimed = nullptr,
                       .slices = static_cast<int>(slices),
                       .tiles = static_cast<int>(tiles),
                       .slices_per_round = static_cast<int>(std::min(slices, slices_per_round))},
          .grid = static_cast<int>(std::min<int64_t>(slices * tiles, device.multiprocessors))};
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  if (auto reason = why_not_run(*problem.program, shape.queries, shape.keys, device)) return reason;
  const DType dtype = problem.inputs.query.dtype;
  const bool any_dim = dtype == DType::kFloat32;
  if (!any_dim && dtype != DType::kBFloat16 && dtype != DType::kFloat16) {
    return fmt::format("the dtype must be float32, bfloat16 or float16, got {}", name_of(dtype));
  }
  for (const int64_t dim : {shape.head_dim, shape.value_dim}) {
    if (any_dim && (dim == 0 || dim > kWideHeadDim)) {
      return fmt::format("head dimensions must be from 1 to {}, got {}", kWideHeadDim, dim);
    }
    if (!any_dim && (dim == 0 || dim > kWideHeadDim || dim % kHeadDimStep != 0)) {
      return fmt::format("head dimensions must be multiples of {0} from {0} to {1}, got {2}",
                         kHeadDimStep, kWideHeadDim, dim);
    }
  }
  if (problem.deterministic && !problem.program->trainable_loads.empty()) {
    return "the gradient of a captured tensor is added up atomically, so it is not deterministic";
  }
  const int64_t tiles = ceil_div(std::max(shape.queries, shape.keys), kBackwardTileQueries);
  if (shape.batch * shape.heads > kMostTiles / std::max<int64_t>(tiles, 1)) {
    return fmt::format("batch x heads x tiles must be at most {}, got {} x {} x {}", kMostTiles,
                       shape.batch, shape.heads, tiles);
  }
  return std::nullopt;
}

std::optional<std::string> why_not(const MaskProblem& problem, const runtime::DeviceInfo& device) {
  const TensorView& states = problem.blocks.states;
  if (states.sizes[0] * states.sizes[1] > kMostTiles) {
    return fmt::format("batch x heads must be at most {}, got {} x {}", kMostTiles, states.sizes[0],
                       states.sizes[1]);
  }
  return why_not_run(*problem.program, problem.queries, problem.keys, device);
}

Plan plan_forward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const int64_t key_and_value_bytes = shape.keys * (shape.head_dim + shape.value_dim) * 2;
  return plan_of(variant_of(problem, Pass::kForward), shape.batch * shape.heads,
                 ceil_div(shape.queries, kForwardTileQueries),
                 key_heads_in_l2(key_and_value_bytes, device) * (shape.heads / shape.key_heads),
                 device);
}

Plan plan_backward(const Problem& problem, const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  // Q and dO, and the float32 sums for dQ.
  const int64_t query_bytes = shape.heads / shape.key_heads * shape.queries *
                              ((shape.head_dim + shape.value_dim) * 2 + shape.head_dim * 4);
  const Variant variant = variant_of(problem, Pass::kBackward);
  return plan_of(variant, shape.batch * shape.key_heads,
                 ceil_div(shape.keys, tile_keys(variant.head_dim)),
                 key_heads_in_l2(query_bytes, device), device);
}

}  // namespace keel::attention::sm90
