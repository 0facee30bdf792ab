#include "attention/sm80/backend.h"

#include <bit>
#include <cstdint>

#include "attention/cuda/launcher.h"
#include "attention/sm80/plan.h"
#include "attention/sm80/source.h"
#include "base/arithmetic.h"

namespace keel::attention::sm80 {
namespace {

Matrices matrices_of(const TensorView& tensor) {
  constexpr int kChunk = 4;
  bool aligned = std::bit_cast<uintptr_t>(tensor.data) % (kChunk * sizeof(float)) == 0 &&
                 tensor.sizes[3] % kChunk == 0 && tensor.strides[3] == 1;
  for (int dim = 0; dim < 3; ++dim) {
    aligned &= tensor.sizes[dim] == 1 || tensor.strides[dim] % kChunk == 0;
  }
  return {.tensor = strided(tensor),
          .rows = static_cast<int>(tensor.sizes[2]),
          .columns = static_cast<int>(tensor.sizes[3]),
          .has_aligned_rows = aligned};
}

Operands operands_of(const Problem& problem, const Launcher& launcher) {
  const Inputs& inputs = problem.inputs;
  const Shape& shape = problem.shape;
  return {.query = matrices_of(inputs.query),
          .key = matrices_of(inputs.key),
          .value = matrices_of(inputs.value),
          .scale = inputs.scale,
          .key_heads = static_cast<int>(shape.key_heads),
          .heads_per_key_head = static_cast<int>(shape.heads / shape.key_heads),
          .dropout = dropout_of(problem),
          .program = launcher.bind_program(shape, inputs.modification.captures, inputs.block_mask)};
}

// One block for each tile of `length` held rows in each slice.
void launch(const runtime::Kernel& kernel, const Tiling& tiling, int64_t slices, int64_t length,
            const runtime::Stream& stream, const void* arguments) {
  const int64_t blocks = slices * ceil_div(length, tiling.held);
  if (blocks == 0) return;
  kernel.launch({.blocks = static_cast<unsigned>(blocks),
                 .threads = static_cast<unsigned>(tiling.threads()),
                 .shared_bytes = static_cast<unsigned>(tiling.shared_bytes())},
                stream, arguments);
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  if (outputs.output.numel() == 0) return;
  const Shape& shape = problem.shape;
  const Variant variant = plan(problem, Pass::kForward);
  const runtime::Stream stream{problem.inputs.query.device.index, context.stream};
  if (problem.inputs.sequel != Sequel::kNone) {
    compile_together(program_source, problem.program, variant,
                     plan(sequel_of(problem), Pass::kBackward), stream.device);
  }
  const Launcher launcher(program_source, problem.program, variant, stream.device, context);
  const ForwardArguments arguments{
      .operands = operands_of(problem, launcher),
      .output = matrices_of(outputs.output),
      .lse = static_cast<float*>(outputs.lse.data),
      .lse_residual = static_cast<float*>(outputs.lse_residual.data),
      .max_scores = outputs.max_scores ? static_cast<float*>(outputs.max_scores->data) : nullptr};
  launch(launcher.kernels().pass, forward_tiling(variant.head_dim), shape.batch * shape.heads,
         shape.queries, stream, &arguments);
}

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  if (gradients.query.numel() == 0 && gradients.key.numel() == 0) return;
  if (problem.shape.heads == 0) {
    backward(with_some_heads(problem), saved, gradients, context);
    return;
  }
  const Variant variant = plan(problem, Pass::kBackward);
  const Shape& shape = problem.shape;
  const runtime::Stream stream{problem.inputs.query.device.index, context.stream};
  const Launcher launcher(program_source, problem.program, variant, stream.device, context);
  const ProgramKernels& kernels = launcher.kernels();

  const int64_t queries = shape.batch * shape.heads * shape.queries;
  BackwardArguments arguments{.operands = operands_of(problem, launcher),
                              .output = matrices_of(saved.output),
                              .d_output = matrices_of(gradients.output),
                              .d_query = matrices_of(gradients.query),
                              .d_key = matrices_of(gradients.key),
                              .d_value = matrices_of(gradients.value),
                              .d_lse = gradients.lse ? strided(*gradients.lse) : StridedTensor{},
                              .lse = static_cast<const float*>(saved.lse.data),
                              .lse_residual = static_cast<const float*>(saved.lse_residual.data),
                              .statistics = static_cast<Statistics*>(launcher.allocate(
                                  checked_product({queries, sizeof(Statistics)})))};
  launcher.bind_gradients(shape, gradients.captures, arguments.operands.program);

  launcher.launch_warps(kernels.prepare_backward, queries, &arguments);
  launch(kernels.query_gradient, query_gradient_tiling(variant.head_dim), shape.batch * shape.heads,
         shape.queries, stream, &arguments);
  launch(kernels.pass, key_gradient_tiling(variant.head_dim), shape.batch * shape.key_heads,
         shape.keys, stream, &arguments);
  launcher.scatter_sums(shape, arguments.operands.program);
}

}  // namespace keel::attention::sm80
