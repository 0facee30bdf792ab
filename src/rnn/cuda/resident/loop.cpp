#include "rnn/cuda/resident/loop.h"

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/cuda/alignment.h"
#include "rnn/cuda/source.h"

namespace keel::rnn::cuda::resident {
namespace {

template <class PassTensors>
float* launch(const Plan& plan, const Call& call, const PassTensors& tensors, int64_t bias_sums) {
  const Problem& problem = call.problem;
  const Tiling& tiling = plan.tiling;
  const int64_t mail_words = int64_t{2} * plan.groups * tiling.sent_words();
  auto* words =
      call.stream.allocate<unsigned>((mail_words + bias_sums) * int64_t{sizeof(unsigned)});
  runtime::fill_bytes(words, 0, mail_words * sizeof(unsigned), call.stream);
  const Arguments<PassTensors> arguments{
      tensors, call.layer.hidden_weight.data, words,
      bias_sums > 0 ? reinterpret_cast<float*>(words + mail_words) : nullptr};
  jit::launch<loop_source>(Variant{problem.cell, problem.dtype, tiling,
                                   has_aligned_strips(tensors, problem.dtype, tiling.width())},
                           {.blocks = static_cast<unsigned>(plan.groups * tiling.slices()),
                            .threads = kThreads,
                            .shared_bytes = static_cast<unsigned>(tiling.shared_bytes()),
                            .cooperative = tiling.slices() > 1},
                           call.stream, &arguments);
  return arguments.bias_sums;
}

}  // namespace

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const Tiling& tiling = variant.tiling;
  return jit::kernel_source(
      tiling.is_forward ? "keel_rnn_resident_forward" : "keel_rnn_resident_backward",
      "rnn/cuda/resident", "loop", "kThreads, 1",
      tiling.is_forward ? "Arguments<ForwardTensors>" : "Arguments<BackwardTensors>",
      fmt::format("Loop<{}, {}, Tiling{{{}, {}, {}, {}, {}, {}, {}}}, {}>::run",
                  device_cell(variant.cell), jit::device_type(variant.dtype), tiling.is_forward,
                  tiling.element_bytes, tiling.gates, tiling.hidden, tiling.units, tiling.rows,
                  tiling.splits, variant.aligned),
      device);
}

void run(const Plan& plan, const Call& call, const ForwardTensors& tensors) {
  launch(plan, call, tensors, 0);
}

BiasSums run(const Plan& plan, const Call& call, const BackwardTensors& tensors, bool sums_biases) {
  const int64_t sums = sums_biases ? plan.groups * call.gate_stride : 0;
  return {launch(plan, call, tensors, sums), plan.groups};
}

}  // namespace keel::rnn::cuda::resident
