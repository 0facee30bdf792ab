#include "attention/sm90/backend.h"

#include <array>

#include "attention/cuda/launcher.h"
#include "attention/sm80/backend.h"
#include "attention/sm90/plan.h"
#include "attention/sm90/source.h"
#include "base/arithmetic.h"
#include "base/view.h"
#include "jit/modules.h"
#include "runtime/tensor_map.h"

namespace keel::attention::sm90 {
namespace {

Schedule start_schedule(const Launcher& launcher, const Plan& plan) {
  Schedule schedule = plan.schedule;
  if (plan.needs_counter()) {
    schedule.claimed = static_cast<unsigned*>(launcher.allocate_zeros(sizeof(unsigned)));
  }
  return schedule;
}

void launch_attention(const Launcher& launcher, const Plan& plan, const void* arguments) {
  launcher.launch(launcher.kernels().pass,
                  {.blocks = static_cast<unsigned>(plan.grid),
                   .threads = static_cast<unsigned>(
                       block_threads(plan.variant.pass == Pass::kBackward, plan.variant.head_dim)),
                   .shared_bytes = kSharedBytes,
                   .cooperative = plan.variant.takes_turns},
                  arguments);
}

// An empty tensor gets a blank map, which no kernel then uses.
device::TensorMap tile_map(const TensorView& tensor, Tiles tiles) {
  constexpr uint32_t kPanelColumns = 64;
  if (tensor.numel() == 0) return {};
  const uint32_t rows = device::rows_per_box(tiles.rows, tiles.period);
  return runtime::make_tensor_map(tensor, std::array<uint32_t, 4>{1, 1, rows, kPanelColumns},
                                  tiles.period);
}

device::TensorMap store_map(const TensorView& tensor, const Plan& plan) {
  return tile_map(tensor, {kStoreRows, plan.queries.period});
}

runtime::Kernel finish_kernel(const Variant& variant, int device) {
  return jit::kernel_of<finish_source>(
      Variant{.dtype = variant.dtype, .head_dim = variant.head_dim}, device);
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
  if (problem.inputs.query.dtype == DType::kFloat32) {
    sm80::forward(problem, outputs, context);
    return;
  }
  if (outputs.output.numel() == 0) return;
  const Inputs& inputs = problem.inputs;
  const int device = inputs.query.device.index;
  const Plan plan = plan_forward(problem, runtime::device_info({device, context.stream}));
  if (inputs.sequel != Sequel::kNone) {
    const Variant sequel = plan_backward(sequel_of(problem), runtime::device_info(device)).variant;
    compile_together(program_source, problem.program, plan.variant, sequel, device,
                     [&] { finish_kernel(sequel, device); });
  }
  const Launcher launcher(program_source, problem.program, plan.variant, device, context);

  const TensorView output = launcher.writable(outputs.output);
  const ForwardArguments arguments{
      .query = tile_map(launcher.readable(inputs.query), plan.queries),
      .key = tile_map(launcher.readable(inputs.key), plan.keys),
      .value = tile_map(launcher.readable(inputs.value), plan.keys),
      .output = store_map(output, plan),
      .lse = static_cast<float*>(outputs.lse.data),
      .lse_residual = static_cast<float*>(outputs.lse_residual.data),
      .max_scores = static_cast<float*>(data_of(outputs.max_scores)),
      .dropout = dropout_of(problem),
      .scale = inputs.scale,
      .heads_per_key_head = static_cast<int>(problem.shape.group()),
      .schedule = start_schedule(launcher, plan),
      .program =
          launcher.bind_program(problem.shape, inputs.modification.captures, inputs.block_mask)};
  launch_attention(launcher, plan, &arguments);
  launcher.deliver(output, outputs.output);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  if (problem.inputs.query.dtype == DType::kFloat32) {
    sm80::backward(problem, saved, gradients, context);
    return;
  }
  if (gradients.query.numel() == 0 && gradients.key.numel() == 0) return;
  if (problem.shape.heads == 0) {
    backward(with_some_heads(problem), saved, gradients, context);
    return;
  }
  const Inputs& inputs = problem.inputs;
  const Shape& shape = problem.shape;
  const int device = inputs.query.device.index;
  const Plan plan = plan_backward(problem, runtime::device_info({device, context.stream}));
  const Launcher launcher(program_source, problem.program, plan.variant, device, context);

  const TensorView d_output = launcher.readable(gradients.output);
  const TensorView d_query = launcher.writable(gradients.query);
  const TensorView d_key = launcher.writable(gradients.key);
  const TensorView d_value = launcher.writable(gradients.value);
  const int64_t tiles = shape.batch * shape.heads * plan.queries.count(shape.queries);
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
      .query = tile_map(launcher.readable(inputs.query), plan.queries),
      .key = tile_map(launcher.readable(inputs.key), plan.keys),
      .value = tile_map(launcher.readable(inputs.value), plan.keys),
      .d_output = tile_map(d_output, plan.queries),
      .d_key = store_map(d_key, plan),
      .d_value = store_map(d_value, plan),
      .d_query = strided(d_query),
      .dropout = dropout_of(problem),
      .head_dim = static_cast<int>(shape.head_dim),
      .query_tiles = query_tiles,
      .scale = inputs.scale,
      .gradient_scale = gradient_scale(problem),
      .heads_per_key_head = static_cast<int>(shape.group()),
      .schedule = start_schedule(launcher, plan),
      .program = program};
  launch_attention(launcher, plan, &arguments);
  launcher.scatter_sums(shape, gradients.captures, program);

  const FinishArguments finish{.d_query = store_map(d_query, plan),
                               .query_tiles = query_tiles,
                               .gradient_scale = arguments.gradient_scale,
                               .heads = program.heads,
                               .queries = program.queries,
                               .period = plan.queries.period};
  launcher.launch_blocks(finish_kernel(plan.variant, device), tiles, &finish);
  launcher.deliver(d_query, gradients.query);
  launcher.deliver(d_key, gradients.key);
  launcher.deliver(d_value, gradients.value);
}

}  // namespace keel::attention::sm90
