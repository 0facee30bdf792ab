#include "rnn/sm90/steps.h"

#include <array>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/cuda/alignment.h"
#include "rnn/sm90/pack.h"

namespace keel::rnn::sm90::steps {
namespace {

// Takes the turns from `first` to `last`. The first has no product.
template <class PassTensors>
void take_turns(const Plan& plan, const cuda::Call& call, const PassTensors& tensors, Pass pass,
                int first, int last) {
  const Problem& problem = call.problem;
  const Tiling& tiling = plan.tiling;
  const int64_t line_bytes = int64_t{tiling.panels} * kLineBytes;
  const int64_t operand_bytes = round_up(problem.batch, tiling.rows) * line_bytes;
  const int64_t weight_bytes = packed_bytes(tiling, problem, pass);
  char* weights =
      call.stream.allocate<char>(weight_bytes + 2 * operand_bytes + call.carried_bytes());
  std::array operands{weights + weight_bytes, weights + weight_bytes + operand_bytes};

  // No launch writes the terms that pad the last panel.
  const int64_t terms =
      int64_t{tiling.gate_stride} * (pass == Pass::kForward ? 1 : problem.gates());
  if (terms * size_of(problem.dtype) < line_bytes) {
    runtime::fill_bytes(operands[0], 0, 2 * operand_bytes, call.stream);
  }
  pack_weights(tiling, call, pass, weights);

  const Variant variant{{pass, problem.cell, problem.dtype, false, kStripWidth,
                         cuda::has_aligned_strips(tensors, problem.dtype)},
                        tiling.units};
  const runtime::Kernel kernel = jit::kernel_of<step_source>(variant, call.stream.device);
  void* carried = operands[1] + operand_bytes;
  const int direction = pass == Pass::kForward ? 1 : -1;
  for (int turn = first; turn != last + direction; turn += direction) {
    const int sequences = call.sequences_at(turn);
    const Arguments<PassTensors> arguments{
        tensors,    {turn, sequences, carried}, tiling, turn != first, weights, operands[0],
        operands[1]};
    const int64_t tiles = ceil_div(sequences, tiling.rows) * tiling.tiles;
    // The first waits for the weights, which the others load before they wait.
    kernel.launch({.blocks = static_cast<unsigned>(tiles * tiling.splits),
                   .threads = kThreads,
                   .shared_bytes = static_cast<unsigned>(shared_bytes_for(plan.columns)),
                   .cluster = static_cast<unsigned>(tiling.splits),
                   .starts_early = turn != first},
                  call.stream, &arguments);
    std::swap(operands[0], operands[1]);
  }
}

}  // namespace

jit::Source step_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const Pass pass = variant.strip.pass;
  return jit::kernel_source(
      pass == Pass::kForward ? "keel_rnn_step_forward" : "keel_rnn_step_backward", "rnn/sm90",
      "step", "kThreads, 1", fmt::format("Arguments<{}>", cuda::device_tensors(pass)),
      fmt::format("Step<{}, {}>::run", cuda::device_pass(variant.strip), variant.units), device);
}

void run(const Plan& plan, const cuda::Call& call, const cuda::ForwardTensors& tensors) {
  take_turns(plan, call, tensors, Pass::kForward, -1, tensors.steps - 1);
}

void run(const Plan& plan, const cuda::Call& call, const cuda::BackwardTensors& tensors) {
  take_turns(plan, call, tensors, Pass::kBackward, tensors.steps - 1,
             tensors.wants_start() ? -1 : 0);
}

}  // namespace keel::rnn::sm90::steps
