#include "rnn/cuda/narrow/loop.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/cuda/narrow/arguments.h"

namespace keel::rnn::cuda::narrow {
namespace {

// As many as have registers at once.
int blocks_of(const Problem& problem, const runtime::DeviceInfo& device) {
  const int fitting =
      device.multiprocessors * (kThreads / threads_for(static_cast<int>(problem.hidden)));
  return static_cast<int>(std::min<int64_t>(problem.batch, fitting));
}

template <class PassTensors>
BiasSums launch(const Call& call, const PassTensors& tensors, Pass pass, bool sums_biases) {
  const Problem& problem = call.problem;
  const int blocks = blocks_of(problem, call.stream.info());
  const int64_t sums = sums_biases ? blocks * call.gate_stride : 0;
  const Arguments<PassTensors> arguments{
      tensors, call.layer.hidden_weight.data,
      call.stream.allocate<float>(sums * int64_t{sizeof(float)})};
  const Variant variant{{.pass = pass, .cell = problem.cell, .dtype = problem.dtype, .width = 1},
                        tensors.hidden};
  jit::launch<loop_source>(
      variant, {static_cast<unsigned>(blocks), static_cast<unsigned>(threads_for(variant.hidden))},
      call.stream, &arguments);
  return {arguments.bias_sums, blocks};
}

}  // namespace

std::optional<double> estimate(const Problem& problem, Pass pass,
                               const runtime::DeviceInfo& device) {
  if (problem.hidden > kMostUnits || problem.projects || problem.dtype == DType::kFloat64 ||
      problem.steps == 0) {
    return std::nullopt;
  }
  constexpr double kPerTurn = 0.6;
  constexpr double kPerSequence = 1.5;  // Its first loads come from device memory.
  const double sequences = ceil_div(problem.batch, blocks_of(problem, device));
  return kLaunch + kPerSequence * sequences + kPerTurn * turns_in(sequences, problem) +
         moving_time(problem, pass, device) / 2;
}

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const Pass pass = variant.strip.pass;
  return jit::kernel_source(
      pass == Pass::kForward ? "keel_rnn_narrow_forward" : "keel_rnn_narrow_backward",
      "rnn/cuda/narrow", "loop", std::to_string(threads_for(variant.hidden)),
      fmt::format("Arguments<{}>", device_tensors(pass)),
      fmt::format("Loop<{}, {}>::run", device_pass(variant.strip), variant.hidden), device);
}

void run(const Call& call, const ForwardTensors& tensors) {
  launch(call, tensors, Pass::kForward, false);
}

BiasSums run(const Call& call, const BackwardTensors& tensors, bool sums_biases) {
  return launch(call, tensors, Pass::kBackward, sums_biases);
}

}  // namespace keel::rnn::cuda::narrow
