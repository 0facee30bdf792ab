#include "attention/sm80/backend.h"

#include <array>
#include <cstdint>

#include "attention/cuda/decode.h"
#include "attention/cuda/launcher.h"
#include "attention/cuda/work_list.h"
#include "attention/sm80/plan.h"
#include "attention/sm80/source.h"
#include "base/arithmetic.h"

namespace keel::attention::sm80 {
namespace {

// Only the float32 kernels take any strides.
bool is_usable(const TensorView& tensor) {
  return tensor.dtype == DType::kFloat32 || matrices_of(tensor).has_aligned_rows;
}

TensorView readable(const Launcher& launcher, const TensorView& tensor) {
  return is_usable(tensor) ? tensor : launcher.readable(tensor);
}

TensorView writable(const Launcher& launcher, const TensorView& tensor) {
  return is_usable(tensor) ? tensor : launcher.writable(tensor);
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.output.numel() == 0) return;
  const Inputs& inputs = problem.inputs;
  const runtime::CallStream stream(inputs.query.device.index, context);
  const Variant variant = plan_variant(problem, Pass::kForward);
  if (inputs.expected_backward != ExpectedBackward::kNone &&
      !is_compiled(problem.program, variant, stream.device)) {
    const std::array variants{variant, plan_variant(backward_of(problem), Pass::kBackward)};
    compile_together(program_source, problem.program, variants, stream.device);
  }
  const Launcher launcher(program_source, problem.program, variant, stream);
  Plan plan = plan_job(Job::kOutput, variant, problem, stream.info());

  const TensorView value = readable(launcher, inputs.value);
  const TensorView output = writable(launcher, outputs.output);
  ForwardArguments arguments{.inputs = {matrices_of(readable(launcher, inputs.query)),
                                        matrices_of(readable(launcher, inputs.key)),
                                        {}},
                             .output = {},
                             .totals = totals_of(outputs),
                             .call = launcher.bind_call(problem, {&plan.work, 1})};
  const int width = variant.operands.value_width;
  for (int64_t first = 0; first < problem.shape.value_dim; first += width) {
    arguments.inputs.value = matrices_of(columns_of(value, first, width));
    arguments.output = matrices_of(columns_of(output, first, width));
    launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
  }
  launcher.deliver(output, outputs.output);
  decode_short_sequences(problem, outputs, plan.work, arguments.call.program.sequences, stream);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  const Inputs& inputs = problem.inputs;
  const runtime::CallStream stream(inputs.query.device.index, context);
  const Variant variant = plan_variant(problem, Pass::kBackward);
  const Launcher launcher(program_source, problem.program, variant, stream);
  const ProgramKernels& kernels = launcher.kernels();
  const Plan of_keys = plan_job(Job::kKeyGradient, variant, problem, stream.info());
  const Plan of_queries = plan_job(Job::kQueryGradient, variant, problem, stream.info());
  std::array lists{of_keys.work, plan_support(problem, /*period=*/1, stream.info()),
                   of_queries.work};

  const TensorView d_query = writable(launcher, gradients.query);
  const TensorView d_key = writable(launcher, gradients.key);
  const TensorView d_value = writable(launcher, gradients.value);
  const int64_t slices = problem.shape.batch * problem.shape.heads;
  // A strip may overhang the last query.
  const int64_t sum_rows = round_up(problem.shape.queries, kSupportQueries) + kStripRows;
  const int64_t sum_bytes =
      sums_atomically(variant) ? variant.operands.qk_width * sizeof(float) : 0;
  BackwardArguments arguments{
      .inputs = {matrices_of(readable(launcher, inputs.query)),
                 matrices_of(readable(launcher, inputs.key)),
                 matrices_of(readable(launcher, inputs.value))},
      .saved = saved_of(saved, gradients, readable(launcher, saved.output),
                        readable(launcher, gradients.output)),
      .d_query = matrices_of(d_query),
      .d_key = matrices_of(d_key),
      .d_value = matrices_of(d_value),
      .gradient_scale = gradient_scale(problem),
      .statistics = static_cast<Statistics*>(
          launcher.allocate(checked_product({slices, problem.shape.queries, sizeof(Statistics)}))),
      .query_sums = static_cast<float*>(
          launcher.allocate_zeros(checked_product({slices, sum_rows, sum_bytes}))),
      .sum_rows = static_cast<int>(sum_rows),
      .call = launcher.bind_call(problem, lists)};
  launcher.bind_gradients(gradients.captures, arguments.call.program);

  const auto& [key_tiles, support, query_tiles] = lists;
  const auto launch = [&](const runtime::Kernel& kernel, const runtime::LaunchShape& shape,
                          const WorkList& list) {
    arguments.call.schedule = list.schedule;
    launcher.launch(kernel, shape, &arguments);
  };
  const runtime::LaunchShape small{.blocks = count_blocks(support), .threads = kSupportThreads};
  launch(kernels.prepare_backward, small, support);
  launch(kernels.pass, of_keys.launch, key_tiles);
  if (sums_atomically(variant)) {
    launch(kernels.finish_backward, small, support);
  } else {
    launch(kernels.query_gradient, of_queries.launch, query_tiles);
  }
  launcher.scatter_sums(gradients.captures, arguments.call.program);
  launcher.deliver(d_query, gradients.query);
  launcher.deliver(d_key, gradients.key);
  launcher.deliver(d_value, gradients.value);
}

}  // namespace keel::attention::sm80
