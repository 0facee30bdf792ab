#include "attention/sm80/backend.h"

#include <cstdint>

#include "attention/cuda/launcher.h"
#include "attention/sm80/plan.h"
#include "attention/sm80/source.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"

namespace keel::attention::sm80 {
namespace {

Matrices matrices_of(const TensorView& tensor) {
  constexpr int kChunkBytes = 16;
  const int chunk = kChunkBytes / size_of(tensor.dtype);
  bool aligned = is_aligned_to(kChunkBytes, tensor.data) && tensor.sizes[3] % chunk == 0 &&
                 tensor.strides[3] == 1;
  for (int dim = 0; dim < 3; ++dim) {
    aligned &= tensor.sizes[dim] == 1 || tensor.strides[dim] % chunk == 0;
  }
  return {.tensor = strided(tensor),
          .rows = static_cast<int>(tensor.sizes[2]),
          .columns = static_cast<int>(tensor.sizes[3]),
          .has_aligned_rows = aligned};
}

// Only the float32 kernels take any strides.
bool is_usable(const TensorView& tensor) {
  return tensor.dtype == DType::kFloat32 || matrices_of(tensor).has_aligned_rows;
}

Matrices readable(const Launcher& launcher, const TensorView& tensor) {
  return matrices_of(is_usable(tensor) ? tensor : launcher.readable(tensor));
}

TensorView writable(const Launcher& launcher, const TensorView& tensor) {
  return is_usable(tensor) ? tensor : launcher.writable(tensor);
}

Operands operands_of(const Problem& problem, const Launcher& launcher, const Schedule& schedule) {
  const Inputs& inputs = problem.inputs;
  const Shape& shape = problem.shape;
  return {.query = readable(launcher, inputs.query),
          .key = readable(launcher, inputs.key),
          .value = readable(launcher, inputs.value),
          .scale = inputs.scale,
          .key_heads = static_cast<int>(shape.key_heads),
          .heads_per_key_head = static_cast<int>(shape.group()),
          .schedule = schedule,
          .dropout = dropout_of(problem),
          .program = launcher.bind_program(shape, inputs.modification.captures, inputs.block_mask)};
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.output.numel() == 0) return;
  const int device = problem.inputs.query.device.index;
  const Variant variant = plan_variant(problem, Pass::kForward);
  if (problem.inputs.sequel != Sequel::kNone) {
    compile_together(program_source, problem.program, variant,
                     plan_variant(sequel_of(problem), Pass::kBackward), device);
  }
  const Launcher launcher(program_source, problem.program, variant, device, context);
  const Plan plan = plan_job(Job::kOutput, variant, problem.shape, runtime::device_info(device));

  const TensorView output = writable(launcher, outputs.output);
  const ForwardArguments arguments{.operands = operands_of(problem, launcher, plan.schedule),
                                   .output = matrices_of(output),
                                   .lse = static_cast<float*>(outputs.lse.data),
                                   .lse_residual = static_cast<float*>(outputs.lse_residual.data),
                                   .max_scores = static_cast<float*>(data_of(outputs.max_scores))};
  launcher.launch(launcher.kernels().pass, plan.launch, &arguments);
  launcher.deliver(output, outputs.output);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  if (gradients.query.numel() == 0 && gradients.key.numel() == 0) return;
  if (problem.shape.heads == 0) {
    backward(with_some_heads(problem), saved, gradients, context);
    return;
  }
  const Shape& shape = problem.shape;
  const int device = problem.inputs.query.device.index;
  const Variant variant = plan_variant(problem, Pass::kBackward);
  const Launcher launcher(program_source, problem.program, variant, device, context);
  const ProgramKernels& kernels = launcher.kernels();
  const Plan plan = plan_job(Job::kKeyGradient, variant, shape, runtime::device_info(device));

  const TensorView d_query = writable(launcher, gradients.query);
  const TensorView d_key = writable(launcher, gradients.key);
  const TensorView d_value = writable(launcher, gradients.value);
  const int64_t slices = shape.batch * shape.heads;
  const int64_t padded = round_up(shape.queries, plan.tiling.streamed);
  const int64_t sum_bytes = sums_atomically(variant) ? variant.head_dim * sizeof(float) : 0;
  BackwardArguments arguments{.operands = operands_of(problem, launcher, plan.schedule),
                              .output = readable(launcher, saved.output),
                              .d_output = readable(launcher, gradients.output),
                              .d_query = matrices_of(d_query),
                              .d_key = matrices_of(d_key),
                              .d_value = matrices_of(d_value),
                              .d_lse = gradients.lse ? strided(*gradients.lse) : StridedTensor{},
                              .lse = static_cast<const float*>(saved.lse.data),
                              .lse_residual = static_cast<const float*>(saved.lse_residual.data),
                              .gradient_scale = gradient_scale(problem),
                              .statistics = static_cast<Statistics*>(launcher.allocate(
                                  checked_product({slices, shape.queries, sizeof(Statistics)}))),
                              .query_sums = static_cast<float*>(launcher.allocate_zeros(
                                  checked_product({slices, padded, sum_bytes}))),
                              .strips = static_cast<int>(padded / kStripRows)};
  launcher.bind_gradients(shape, gradients.captures, arguments.operands.program);

  const int64_t queries_for_warp = variant.dtype == DType::kFloat32 ? 1 : kStripRows;
  const int64_t warps = slices * ceil_div(shape.queries, queries_for_warp);
  launcher.launch_warps(kernels.prepare_backward, warps, &arguments);
  launcher.launch(kernels.pass, plan.launch, &arguments);
  launcher.scatter_sums(shape, gradients.captures, arguments.operands.program);
  if (sums_atomically(variant)) {
    launcher.launch_warps(kernels.finish_backward, warps, &arguments);
  } else {
    const Plan own = plan_job(Job::kQueryGradient, variant, shape, runtime::device_info(device));
    arguments.operands.schedule = own.schedule;
    launcher.launch(kernels.query_gradient, own.launch, &arguments);
  }
  launcher.deliver(d_query, gradients.query);
  launcher.deliver(d_key, gradients.key);
  launcher.deliver(d_value, gradients.value);
}

}  // namespace keel::attention::sm80
