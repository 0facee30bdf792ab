#include "attention/sm90/backend.h"

#include <algorithm>

#include "attention/sm90/float32/backend.h"
#include "attention/sm90/launcher.h"
#include "attention/sm90/plan.h"
#include "base/arithmetic.h"

namespace keel::attention::sm90 {
namespace {

int heads_per_key_head(const Shape& shape) {
  return static_cast<int>(shape.heads / shape.key_heads);
}

float gradient_scale(const Problem& problem) {
  const Node& slope = problem.program->graph[problem.program->slope];
  return problem.inputs.scale * (slope.op == Op::kConst ? slope.real : 1);
}

Variant variant_of_sequel(Problem problem, int device) {
  problem.writes_max_scores = false;
  problem.deterministic = problem.inputs.sequel == Sequel::kDeterministicBackward;
  return plan_backward(problem, runtime::device_info(device)).variant;
}

QueryTiles allocate_query_tiles(const Launcher& launcher, const Plan& plan, int64_t tiles) {
  const auto for_each_tile = [&](int64_t bytes) {
    return launcher.allocate(checked_product({tiles, bytes}));
  };
  const int64_t word = plan.variant.takes_turns ? sizeof(unsigned) : 0;
  const int64_t visit_words = ceil_div(plan.schedule.tiles, 32);
  return {.statistics = static_cast<QueryStatistics*>(for_each_tile(sizeof(QueryStatistics))),
          .sums = for_each_tile(
              checked_product({kBackwardTileQueries, plan.variant.head_dim, sizeof(float)})),
          .visits = static_cast<unsigned*>(for_each_tile(visit_words * word)),
          .turns = static_cast<unsigned*>(for_each_tile(kTurnCounters * word)),
          .visit_words = static_cast<int>(visit_words)};
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.output.numel() == 0) return;
  const Inputs& inputs = problem.inputs;
  const int device = inputs.query.device.index;
  const Plan plan = plan_forward(problem, runtime::device_info(device));
  if (inputs.sequel != Sequel::kNone) {
    compile_together(problem.program, plan.variant, variant_of_sequel(problem, device), device);
  }
  if (plan.variant.dtype == DType::kFloat32) {
    float32::forward(problem, plan.variant, outputs, context);
    return;
  }
  const Launcher launcher(problem.program, plan.variant, device, context);

  const TensorView output = launcher.writable(outputs.output);
  const ForwardArguments arguments{
      .query = tile_map(launcher.readable(inputs.query), kForwardTileQueries),
      .key = tile_map(launcher.readable(inputs.key), tile_keys(plan.variant.head_dim)),
      .value = tile_map(launcher.readable(inputs.value), tile_keys(plan.variant.head_dim)),
      .output = tile_map(output, kStoreRows),
      .lse = static_cast<float*>(outputs.lse.data),
      .lse_residual = static_cast<float*>(outputs.lse_residual.data),
      .max_scores = outputs.max_scores ? static_cast<float*>(outputs.max_scores->data) : nullptr,
      .dropout = dropout_of(problem),
      .scale = inputs.scale,
      .heads_per_key_head = heads_per_key_head(problem.shape),
      .schedule = launcher.start_schedule(plan),
      .program =
          launcher.bind_program(problem.shape, inputs.modification.captures, inputs.block_mask)};
  launcher.launch_attention(plan, &arguments);
  launcher.deliver(output, outputs.output);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  if (gradients.query.numel() == 0 && gradients.key.numel() == 0) return;
  if (problem.shape.heads == 0) {
    // The keys are unused, just as when each key head has one head with no queries.
    Problem idle = problem;
    idle.shape.heads = idle.shape.key_heads;
    idle.shape.queries = 0;
    backward(idle, saved, gradients, context);
    return;
  }
  const Inputs& inputs = problem.inputs;
  const Shape& shape = problem.shape;
  const int device = inputs.query.device.index;
  const Plan plan = plan_backward(problem, runtime::device_info(device));
  if (plan.variant.dtype == DType::kFloat32) {
    float32::backward(problem, plan.variant, saved, gradients, context);
    return;
  }
  const Launcher launcher(problem.program, plan.variant, device, context);

  const TensorView d_output = launcher.readable(gradients.output);
  const TensorView d_query = launcher.writable(gradients.query);
  const TensorView d_key = launcher.writable(gradients.key);
  const TensorView d_value = launcher.writable(gradients.value);
  const int64_t tiles = shape.batch * shape.heads * ceil_div(shape.queries, kBackwardTileQueries);
  const QueryTiles query_tiles = allocate_query_tiles(launcher, plan, tiles);
  ProgramArguments program =
      launcher.bind_program(shape, inputs.modification.captures, inputs.block_mask);
  launcher.bind_gradients(shape, gradients.captures, program);

  const PrepareArguments prepare{.output = strided(launcher.readable(saved.output)),
                                 .d_output = strided(d_output),
                                 .d_lse = gradients.lse ? strided(*gradients.lse) : StridedTensor{},
                                 .lse = static_cast<const float*>(saved.lse.data),
                                 .lse_residual = static_cast<const float*>(saved.lse_residual.data),
                                 .value_dim = static_cast<int>(shape.value_dim),
                                 .query_tiles = query_tiles,
                                 .program = program};
  launcher.launch_blocks(launcher.kernels().prepare_backward, tiles, &prepare);

  const BackwardArguments arguments{
      .query = tile_map(launcher.readable(inputs.query), kBackwardTileQueries),
      .key = tile_map(launcher.readable(inputs.key), tile_keys(plan.variant.head_dim)),
      .value = tile_map(launcher.readable(inputs.value), tile_keys(plan.variant.head_dim)),
      .d_output = tile_map(d_output, kBackwardTileQueries),
      .d_key = tile_map(d_key, kStoreRows),
      .d_value = tile_map(d_value, kStoreRows),
      .d_query = strided(d_query),
      .dropout = dropout_of(problem),
      .head_dim = static_cast<int>(shape.head_dim),
      .query_tiles = query_tiles,
      .scale = inputs.scale,
      .gradient_scale = gradient_scale(problem),
      .heads_per_key_head = heads_per_key_head(shape),
      .schedule = launcher.start_schedule(plan),
      .program = program};
  launcher.launch_attention(plan, &arguments);
  launcher.scatter_sums(shape, program);

  const FinishArguments finish{.d_query = tile_map(d_query, kStoreRows),
                               .query_tiles = query_tiles,
                               .gradient_scale = arguments.gradient_scale,
                               .heads = program.heads,
                               .queries = program.queries};
  launcher.launch_blocks(launcher.support().finish_backward, tiles, &finish);
  launcher.deliver(d_query, gradients.query);
  launcher.deliver(d_key, gradients.key);
  launcher.deliver(d_value, gradients.value);
}

void classify_blocks(const MaskProblem& problem, const Context& context) {
  const TensorView& states = problem.blocks.states;
  const int device = states.device.index;
  const auto refusal = why_not(problem, runtime::device_info(device));
  require(!refusal, "create_block_mask: the sm90 back end declines: {}", refusal.value_or(""));
  if (states.numel() == 0) return;

  const Launcher launcher(problem.program, {.pass = Pass::kClassify}, device, context);
  const Shape shape{.batch = states.sizes[0],
                    .heads = states.sizes[1],
                    .queries = problem.queries,
                    .keys = problem.keys};
  const ProgramArguments arguments = launcher.bind_program(shape, problem.captures, problem.blocks);
  // A warp takes up to 32 blocks at a time, but only once there are enough warps to fill the GPU.
  constexpr int64_t kEnoughWarps = 1 << 15;
  const int64_t warps = std::max(std::min(states.numel(), kEnoughWarps), states.numel() / 32);
  launcher.launch_warps(launcher.kernels().pass, warps, &arguments);
}

}  // namespace keel::attention::sm90
