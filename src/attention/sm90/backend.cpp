#include "attention/sm90/backend.h"

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "attention/cuda/decode.h"
#include "attention/cuda/launcher.h"
#include "attention/cuda/work_list.h"
#include "attention/sm90/alternatives.h"
#include "attention/sm90/eight_bit.h"
#include "attention/sm90/plan.h"
#include "attention/sm90/source.h"
#include "attention/sm90/tensor_maps.h"
#include "attention/sm90/tiling.h"
#include "base/arithmetic.h"
#include "jit/modules.h"

namespace keel::attention::sm90 {
namespace {

constexpr int kRowsOfSharesBlock = 8;

device::TensorMap query_map(const TensorView& tensor, const Plan& plan) {
  return tile_map(tensor, plan.variant.packed, plan.tiles.queries, plan.tiles.heads);
}

device::TensorMap key_map(const TensorView& tensor, const Plan& plan) {
  return tile_map(tensor, plan.variant.packed, plan.tiles.keys);
}

// Each warp stores its own strip.
MappedTensor stored(const TensorView& tensor, const Plan& plan) {
  return {tile_map(tensor, plan.variant.packed, {kStripRows, plan.tiles.keys.period}),
          matrices_of(tensor)};
}

runtime::Kernel finish_kernel(const Variant& variant, int device) {
  return jit::kernel_of<finish_source>(
      Variant{.operands = variant.operands, .packed = variant.packed, .period = variant.period},
      device);
}

runtime::Kernel shares_kernel(const Variant& variant, int device) {
  return jit::kernel_of<shares_source>(variant.operands.dtype, device);
}

// Whatever other lengths or the backward pass will need, so that only the first call waits.
void compile_ahead(const Problem& problem, int device) {
  std::vector<Variant> variants = forward_variants(problem);
  const bool trains = problem.inputs.expected_backward != ExpectedBackward::kNone;
  if (trains) variants.push_back(plan_variant(backward_of(problem), Pass::kBackward));
  compile_together(program_source, problem.program, variants, device, [&] {
    if (!trains) return;
    finish_kernel(variants.back(), device);
    shares_kernel(variants.back(), device);
  });
}

QueryScratch allocate_scratch(const Launcher& launcher, const Problem& problem, const Plan& plan,
                              const WorkList& support) {
  const int64_t tiles = support.schedule.tiles;
  const int64_t strips =
      plan.variant.packed
          ? first_packed_strip(problem.sequences(), problem.shape.queries, problem.shape.keys) + 1
          : tiles * (kBackwardTileQueries / kStripRows);
  const auto bytes_of = [&](int64_t count, int64_t bytes) {
    return round_up(checked_product({support.schedule.slices, count, bytes}),
                    runtime::kScratchAlignment);
  };
  const int64_t statistics = bytes_of(tiles, sizeof(TileStatistics));
  const int64_t sums =
      bytes_of(strips, sizeof(float) * kStripRows * plan.variant.operands.qk_width);
  // In one piece, since each allocation costs the host microseconds.
  auto* const start =
      static_cast<std::byte*>(launcher.allocate(statistics + sums + sizeof(unsigned)));
  // Without queries no kernel clears the counter, and the items are all alike.
  const bool has_counter = plan.needs_counter && count_items(support) > 0;
  return {.statistics = reinterpret_cast<TileStatistics*>(start),
          .sums = reinterpret_cast<float*>(start + statistics),
          .claimed = has_counter ? reinterpret_cast<unsigned*>(start + statistics + sums) : nullptr,
          .tiles = static_cast<int>(tiles),
          .strips = static_cast<int>(strips)};
}

StridedTensor allocate_shares(const Launcher& launcher, const Shape& shape, int splits, int width) {
  if (splits == 1) return {};
  const int64_t row = int64_t{splits} * width;
  const int64_t batch = shape.key_heads * shape.keys * row;
  return {launcher.allocate(checked_product({shape.batch, batch, sizeof(float)})),
          {batch, shape.keys * row, row, width}};
}

void add_shares(const Launcher& launcher, const runtime::Kernel& kernel, const Shape& shape,
                const BackwardArguments& pass) {
  const SharesArguments arguments{.key_shares = pass.key_shares,
                                  .value_shares = pass.value_shares,
                                  .d_key = pass.d_key.matrices,
                                  .d_value = pass.d_value.matrices,
                                  .batch = static_cast<unsigned>(shape.batch),
                                  .heads = static_cast<unsigned>(shape.key_heads),
                                  .keys = static_cast<unsigned>(shape.keys),
                                  .splits = pass.call.schedule.splits};
  const int64_t rows = shape.batch * shape.key_heads * shape.keys;
  if (arguments.splits > 1)
    launcher.launch_blocks(kernel, 2 * ceil_div(rows, kRowsOfSharesBlock), &arguments);
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.output.numel() == 0) return;
  const Inputs& inputs = problem.inputs;
  const runtime::CallStream stream(inputs.query.device.index, context);
  Plan plan = plan_forward(problem, stream.info());
  if (!is_compiled(problem.program, plan.variant, stream.device))
    compile_ahead(problem, stream.device);
  const Launcher launcher(program_source, problem.program, plan.variant, stream);

  const auto source = [&](const TensorView& tensor) {
    return plan.variant.paged || is_float8(tensor.dtype)
               ? map_pool(tensor, plan.variant.page_box_rows)
               : MappedPool{{key_map(tensor, plan), {}}, 0, 0};
  };
  std::optional<Codes> codes;
  if (plan.variant.eight_bit) codes.emplace(problem, plan, launcher, stream);
  const TensorView key = launcher.readable(inputs.key);
  const TensorView value = launcher.readable(inputs.value);
  const TensorView output = launcher.writable(outputs.output);
  ForwardArguments arguments{
      .query = query_map(launcher.readable(inputs.query), plan),
      .key = codes ? codes->quantize_keys(key) : source(key),
      .value = {},
      .output = {},
      .totals = totals_of(outputs),
      .call = codes ? codes->call() : launcher.bind_call(problem, {&plan.work, 1})};
  const int width = plan.variant.operands.value_width;
  for (int64_t first = 0; first < problem.shape.value_dim; first += width) {
    const TensorView columns = columns_of(value, first, width);
    arguments.value = codes ? codes->quantize_values(columns) : source(columns);
    arguments.output = stored(columns_of(output, first, width), plan);
    if (plan.needs_counter) {
      arguments.call.schedule.claimed =
          static_cast<unsigned*>(launcher.allocate_zeros(sizeof(unsigned)));
    }
    launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
  }
  launcher.deliver(output, outputs.output);
  decode_short_sequences(problem, outputs, plan.work, arguments.call.program.sequences, stream);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  const Inputs& inputs = problem.inputs;
  const runtime::CallStream stream(inputs.query.device.index, context);
  const Plan plan = plan_backward(problem, stream.info());
  const Launcher launcher(program_source, problem.program, plan.variant, stream);

  const TensorView d_output = launcher.readable(gradients.output);
  const TensorView d_query = launcher.writable(gradients.query);
  const TensorView d_key = launcher.writable(gradients.key);
  const TensorView d_value = launcher.writable(gradients.value);
  std::array lists{plan.work, plan_support(problem, plan.variant.period, stream.info())};
  const WorkList& query_tiles = lists[1];
  const Operands& operands = plan.variant.operands;
  const int splits = plan.work.schedule.splits;
  BackwardArguments arguments{
      .query = query_map(launcher.readable(inputs.query), plan),
      .key = key_map(launcher.readable(inputs.key), plan),
      .value = key_map(launcher.readable(inputs.value), plan),
      .d_output = query_map(d_output, plan),
      .d_key = {},
      .d_value = {},
      .key_shares = allocate_shares(launcher, problem.shape, splits, operands.qk_width),
      .value_shares = allocate_shares(launcher, problem.shape, splits, operands.value_width),
      .d_query = {},
      .scratch = allocate_scratch(launcher, problem, plan, query_tiles),
      .gradient_scale = gradient_scale(problem),
      .part = 0,
      .call = launcher.bind_call(problem, lists)};
  arguments.call.schedule.claimed = arguments.scratch.claimed;
  launcher.bind_gradients(gradients.captures, arguments.call.program);
  SupportArguments support{
      .saved = saved_of(saved, gradients, launcher.readable(saved.output), d_output),
      .d_query = {},
      .scratch = arguments.scratch,
      .gradient_scale = arguments.gradient_scale,
      .call = arguments.call};
  support.call.schedule = query_tiles.schedule;

  const runtime::Kernel shares = shares_kernel(plan.variant, stream.device);
  for (; arguments.part < backward_tiling(plan.variant).parts; ++arguments.part) {
    const auto part_of = [&](const TensorView& tensor, int width) {
      return columns_of(tensor, arguments.part * width, width);
    };
    arguments.d_key = stored(part_of(d_key, operands.qk_width), plan);
    arguments.d_value = stored(part_of(d_value, operands.value_width), plan);
    arguments.d_query = support.d_query = matrices_of(part_of(d_query, operands.qk_width));
    launcher.launch_blocks(launcher.kernels().prepare_backward, count_blocks(query_tiles),
                           &support);
    launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
    add_shares(launcher, shares, problem.shape, arguments);
    launcher.launch_blocks(finish_kernel(plan.variant, stream.device), count_blocks(query_tiles),
                           &support);
  }
  launcher.scatter_sums(gradients.captures, arguments.call.program);
  launcher.deliver(d_query, gradients.query);
  launcher.deliver(d_key, gradients.key);
  launcher.deliver(d_value, gradients.value);
}

}  // namespace keel::attention::sm90
