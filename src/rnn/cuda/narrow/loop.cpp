#include "rnn/cuda/narrow/loop.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/cuda/narrow/arguments.h"

namespace keel::rnn::cuda::narrow {
namespace {

// As many as have registers at once.
int fitting_teams(const Problem& problem) {
  return kThreads / threads_for(static_cast<int>(problem.hidden));
}

// A second team shortens a turn, but takes the room of another sequence. More gain nothing.
int teams_of(const Problem& problem, const runtime::DeviceInfo& device) {
  return 2 * problem.batch <= int64_t{device.multiprocessors} * fitting_teams(problem) ? 2 : 1;
}

int blocks_of(const Problem& problem, const runtime::DeviceInfo& device) {
  const int fitting = device.multiprocessors * (fitting_teams(problem) / teams_of(problem, device));
  return static_cast<int>(std::min<int64_t>(problem.batch, fitting));
}

int threads_of(const Variant& variant) { return variant.teams * threads_for(variant.hidden); }

template <class PassTensors>
BiasSums launch(const Call& call, const PassTensors& tensors, Pass pass, bool sums_biases) {
  const Problem& problem = call.problem;
  const int blocks = blocks_of(problem, call.stream.info());
  const int teams = teams_of(problem, call.stream.info());
  const int64_t sums = sums_biases ? call.gate_stride * blocks * teams : 0;
  const Arguments<PassTensors> arguments{
      tensors, call.layer.hidden_weight.data,
      call.stream.allocate<float>(sums * int64_t{sizeof(float)})};
  const Variant variant{{.pass = pass, .cell = problem.cell, .dtype = problem.dtype, .width = 1},
                        tensors.hidden,
                        teams};
  jit::launch<loop_source>(
      variant, {static_cast<unsigned>(blocks), static_cast<unsigned>(threads_of(variant))},
      call.stream, &arguments);
  return {arguments.bias_sums, blocks * teams};
}

}  // namespace

std::optional<double> estimate(const Problem& problem, Pass pass,
                               const runtime::DeviceInfo& device) {
  if (problem.hidden > kMostUnits || problem.projects || problem.dtype == DType::kFloat64 ||
      problem.steps == 0) {
    return std::nullopt;
  }
  const double per_turn = teams_of(problem, device) == 1 ? 0.6 : 0.35;
  constexpr double kPerSequence = 1.5;  // Its first loads come from device memory.
  const double sequences = ceil_div(problem.batch, blocks_of(problem, device));
  return kLaunch + kPerSequence * sequences + per_turn * turns_in(sequences, problem) +
         moving_time(problem, pass, device) / 2;
}

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const Pass pass = variant.strip.pass;
  return jit::kernel_source(
      pass == Pass::kForward ? "keel_rnn_narrow_forward" : "keel_rnn_narrow_backward",
      "rnn/cuda/narrow", "loop", std::to_string(threads_of(variant)),
      fmt::format("Arguments<{}>", device_tensors(pass)),
      fmt::format("Loop<{}, {}, {}>::run", device_pass(variant.strip), variant.hidden,
                  variant.teams),
      device);
}

void run(const Call& call, const ForwardTensors& tensors) {
  launch(call, tensors, Pass::kForward, false);
}

BiasSums run(const Call& call, const BackwardTensors& tensors, bool sums_biases) {
  return launch(call, tensors, Pass::kBackward, sums_biases);
}

}  // namespace keel::rnn::cuda::narrow
