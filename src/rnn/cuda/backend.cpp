// Only the recurrent products have to wait for each other. All the others are done for every step
// at once, before or after the time loop.
#include "rnn/cuda/backend.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/environment.h"
#include "base/view.h"
#include "jit/modules.h"
#include "rnn/cuda/alignment.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/narrow/loop.h"
#include "rnn/cuda/plan.h"
#include "rnn/cuda/resident/loop.h"
#include "rnn/cuda/source.h"
#include "rnn/cuda/stepwise.h"
#include "rnn/sm80/source.h"
#include "rnn/sm80/time_loop.h"
#include "rnn/sm90/rows.h"
#include "rnn/sm90/steps.h"

namespace keel::rnn::cuda {
namespace {

using runtime::DenseOperand;

StatePointers pointers_of(const State& state) {
  return {data_of(state.hidden), data_of(state.cell)};
}

// The sizes travel as a launch's parameters, which neither waits for the device nor stops a
// capture.
void describe_packing(const Call& call, Tensors& tensors) {
  const std::span<const int64_t> sizes = call.layer.batch_sizes;
  TableArguments table{};
  table.starts = call.stream.allocate<int>((int64_t{tensors.steps} + tensors.batch) * 4);
  table.lengths = table.starts + tensors.steps;
  for (; table.first_step < tensors.steps; table.first_step += table.steps) {
    int* starts = table.own_starts;
    starts[0] = starts[table.steps];
    table.steps = std::min(kStepsPerTable, tensors.steps - table.first_step);
    for (int i = 0; i < table.steps; ++i) {
      starts[i + 1] = starts[i] + static_cast<int>(sizes[table.first_step + i]);
    }
    const int64_t threads = std::max<int64_t>(table.steps, sizes[table.first_step]);
    jit::launch<tables_source>(std::monostate{},
                               {static_cast<unsigned>(ceil_div(threads, kThreads)), kThreads},
                               call.stream, &table);
  }
  tensors.starts = table.starts;
  tensors.lengths = table.lengths;
}

void describe(const Call& call, const Trace& trace, Tensors& tensors) {
  const Layer& layer = call.layer;
  tensors.steps = static_cast<int>(call.problem.steps);
  tensors.batch = static_cast<int>(call.problem.batch);
  tensors.hidden = static_cast<int>(call.problem.hidden);
  tensors.outputs = static_cast<int>(call.problem.outputs);
  tensors.reverse = layer.reverse;
  tensors.step_stride = layer.batch_first ? 1 : tensors.batch;
  tensors.sequence_stride = layer.batch_first ? tensors.steps : 1;
  tensors.resets = static_cast<const bool*>(data_of(layer.resets));
  tensors.initial = pointers_of(layer.initial);
  tensors.reset_states = pointers_of(layer.reset_states);
  tensors.states = {trace.output.data, data_of(trace.cells)};
  tensors.gates = data_of(trace.gates);
  if (call.problem.padding > 0) describe_packing(call, tensors);
}

Plan plan_of(const Call& call, Pass pass) {
  return plan_pass(call.problem, pass, call.stream.info(),
                   loop_named(from_environment("TORCHKEEL_RNN_LOOP")));
}

// Returns whether one launch has done the whole pass.
bool try_single_step(const Call& call, const ForwardTensors& tensors) {
  const Layer& layer = call.layer;
  const Problem& problem = call.problem;
  const sm80::StepArguments arguments{tensors, layer.input.data, layer.input_weight.data,
                                      layer.hidden_weight.data, static_cast<int>(problem.inputs)};
  const bool aligned =
      is_aligned(tensors, 16) &&
      are_aligned(16, {arguments.input, arguments.input_weight, arguments.hidden_weight});
  if (!sm80::takes_single_step(problem, aligned, call.stream.info())) return false;
  jit::launch<sm80::step_source>(
      sm80::variant_of(problem, Pass::kForward),
      {sm80::single_step_blocks(problem), kThreads, sm80::kPanelSharedBytes}, call.stream,
      &arguments);
  return true;
}

// For the loops that do not sum the gates' gradients as they go.
BiasSums sum_columns(const Call& call, const void* gates_gradient) {
  constexpr int kFewestRows = 64;
  constexpr int kBlocksForEach = 4;  // Multiprocessor.
  const Problem& problem = call.problem;
  const int64_t tiles = ceil_div(call.gate_stride, kSummedColumns);
  const int64_t parts = std::clamp<int64_t>(
      problem.rows() / kFewestRows, 1,
      ceil_div(int64_t{kBlocksForEach} * call.stream.info().multiprocessors, tiles));
  const ColumnArguments arguments{
      .matrix = gates_gradient,
      .sums = call.stream.allocate(parts * call.gate_stride * sum_bytes(problem.dtype)),
      .rows = static_cast<int>(problem.rows()),
      .columns = static_cast<int>(call.gate_stride),
      .parts = static_cast<int>(parts)};
  const bool aligned = call.gate_stride % 4 == 0 && problem.dtype != DType::kFloat64;
  jit::launch<columns_source>(SumVariant{.dtype = problem.dtype, .aligned = aligned},
                              {static_cast<unsigned>(tiles * parts), kThreads}, call.stream,
                              &arguments);
  return {arguments.sums, arguments.parts};
}

void run_backward_loop(const Plan& plan, const Call& call, const BackwardTensors& tensors,
                       void* input_bias, void* hidden_bias) {
  const bool has_biases = input_bias != nullptr || hidden_bias != nullptr;
  BiasSums sums;
  switch (plan.loop) {
    case Loop::kSm80:
      return sm80::TimeLoop(call).run(tensors, input_bias, hidden_bias);
    case Loop::kNarrow:
      sums = narrow::run(call, tensors, has_biases);
      break;
    case Loop::kResident:
      sums = resident::run(plan.resident, call, tensors, has_biases);
      break;
    case Loop::kSm90Rows:
      sums = sm90::rows::run(call, tensors, has_biases);
      break;
    case Loop::kSm90Steps:
      sm90::steps::run(plan.steps, call, tensors);
      break;
    case Loop::kStepwise:
      stepwise::run(call, tensors);
      break;
  }
  if (!has_biases) return;
  if (sums.data == nullptr) sums = sum_columns(call, tensors.gates_gradient);
  const BiasArguments arguments{sums.data, input_bias, hidden_bias, sums.parts, tensors.hidden};
  jit::launch<biases_source>(
      SumVariant{call.problem.cell, call.problem.dtype},
      {static_cast<unsigned>(ceil_div(call.gate_stride, kThreads / kWarps)), kThreads}, call.stream,
      &arguments);
}

void find_weight_gradients(const Call& call, const BackwardTensors& operands,
                           const Gradients& gradients) {
  const Problem& problem = call.problem;
  const auto advance = [&](void* data, int64_t elements) {
    return static_cast<char*>(data) + elements * size_of(problem.dtype);
  };
  // The sum over all rows of left^T right.
  const auto sum_outer_products = [&](void* result, DenseOperand left, int64_t left_columns,
                                      const void* right, int64_t right_columns) {
    left.transposed = true;
    call.multiply(result, right_columns, {left_columns, problem.rows(), right_columns}, left,
                  {right, right_columns});
  };

  const int64_t gates = problem.gates() * problem.hidden;
  const DenseOperand gates_gradient{operands.gates_gradient, call.gate_stride};
  if (gradients.input) {
    call.multiply(gradients.input->data, problem.inputs, {problem.rows(), gates, problem.inputs},
                  gates_gradient, {call.layer.input_weight.data, problem.inputs});
  }
  if (gradients.input_weight) {
    sum_outer_products(gradients.input_weight->data, gates_gradient, gates, call.layer.input.data,
                       problem.inputs);
  }
  if (gradients.hidden_weight) {
    const int64_t shared = problem.cell == Cell::kGru ? 2 * problem.hidden : gates;
    void* result = gradients.hidden_weight->data;
    sum_outer_products(result, gates_gradient, shared, operands.entering_hidden, problem.outputs);
    sum_outer_products(advance(result, shared * problem.outputs),
                       {advance(operands.gates_gradient, gates), call.gate_stride}, gates - shared,
                       operands.entering_hidden, problem.outputs);
  }
  if (gradients.projection) {
    sum_outer_products(gradients.projection->data, {operands.projected_gradient, problem.outputs},
                       problem.outputs, operands.unprojected, problem.hidden);
  }
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_no_tensor_cores(device)) return reason;
  // cuBLASLt's limit, less room to round up.
  constexpr int64_t kMostRows = (int64_t{1} << 31) - 256;
  if (problem.rows() > kMostRows) {
    return fmt::format("steps x batch must be at most {}, got {} x {}", kMostRows, problem.steps,
                       problem.batch);
  }
  // Weights this wide would outgrow any GPU.
  constexpr int64_t kMostUnits = 1 << 18;
  if (problem.hidden > kMostUnits) {
    return fmt::format("the hidden size must be at most {}, got {}", kMostUnits, problem.hidden);
  }
  return std::nullopt;
}

void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context) {
  Call call(layer, context);
  const Problem& problem = call.problem;
  if (problem.batch == 0) return;
  ForwardTensors tensors{};
  describe(call, trace, tensors);
  tensors.input_bias = data_of(layer.input_bias);
  tensors.hidden_bias = data_of(layer.hidden_bias);
  tensors.last = pointers_of(last);
  tensors.saves_gates = trace.gates.has_value();
  if (try_single_step(call, tensors)) return;

  const Plan plan = plan_of(call, Pass::kForward);
  call.allocate({{tensors.gates, call.gate_stride, !trace.gates}});
  call.multiply(tensors.gates, call.gate_stride,
                {problem.rows(), problem.inputs, problem.gates() * problem.hidden},
                {layer.input.data, problem.inputs},
                {layer.input_weight.data, problem.inputs, true});
  switch (plan.loop) {
    case Loop::kNarrow:
      return narrow::run(call, tensors);
    case Loop::kResident:
      return resident::run(plan.resident, call, tensors);
    case Loop::kSm90Rows:
      return sm90::rows::run(call, tensors);
    case Loop::kSm90Steps:
      return sm90::steps::run(plan.steps, call, tensors);
    case Loop::kSm80:
      return sm80::TimeLoop(call).run(tensors);
    case Loop::kStepwise:
      return stepwise::run(call, tensors);
  }
}

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context) {
  Call call(layer, context);
  const Problem& problem = call.problem;
  const auto clear = [&](const std::optional<TensorView>& tensor) {
    if (tensor) call.clear(tensor->data, tensor->numel());
  };
  BackwardTensors tensors{};
  describe(call, trace, tensors);
  tensors.states_gradient = pointers_of(upstream.steps);
  tensors.last_gradient = pointers_of(upstream.last);
  tensors.initial_gradient = pointers_of(gradients.initial);
  tensors.reset_states_gradient = pointers_of(gradients.reset_states);
  call.allocate({{tensors.gates_gradient, call.gate_stride,
                  gradients.input || gradients.input_weight || gradients.hidden_weight ||
                      gradients.input_bias || gradients.hidden_bias},
                 {tensors.entering_hidden, problem.outputs, gradients.hidden_weight.has_value()},
                 {tensors.unprojected, problem.hidden, gradients.projection.has_value()},
                 {tensors.projected_gradient, problem.outputs, gradients.projection.has_value()}});

  clear(gradients.reset_states.hidden);
  clear(gradients.reset_states.cell);
  if (problem.batch == 0) {
    clear(gradients.input_bias);
    clear(gradients.hidden_bias);
  } else {
    run_backward_loop(plan_of(call, Pass::kBackward), call, tensors, data_of(gradients.input_bias),
                      data_of(gradients.hidden_bias));
  }
  find_weight_gradients(call, tensors, gradients);
}

}  // namespace keel::rnn::cuda
