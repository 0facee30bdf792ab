// Only the recurrent products have to wait for each other. All the others are done for every step
// at once, before or after the time loop.
#include "rnn/sm80/backend.h"

#include <array>
#include <initializer_list>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "rnn/sm80/pointers.h"
#include "rnn/sm80/products.h"
#include "rnn/sm80/source.h"
#include "rnn/sm80/time_loop.h"

namespace keel::rnn::sm80 {
namespace {

using runtime::DenseOperand;

class Call {
 public:
  Call(const Layer& layer, const Context& context)
      : problem(problem_of(layer)),
        rows(problem.steps * problem.batch),
        gate_stride(kSavedGates * problem.hidden),
        stream(layer.input.device.index, context) {}

  // Scratch with a row for each step of each sequence.
  struct Matrix {
    void*& data;
    int64_t columns;
    bool is_needed;
  };

  // Together with the products' workspace, since an allocation costs as much as a launch.
  void allocate(std::initializer_list<Matrix> matrices) {
    const auto bytes_of = [&](const Matrix& matrix) {
      return matrix.is_needed ? checked_product({rows, matrix.columns, size_of(problem.dtype)}) : 0;
    };
    Offsets all(runtime::kScratchAlignment);
    all.reserve(runtime::kProductWorkspaceBytes);
    Offsets placed = all;
    for (const Matrix& matrix : matrices) all.reserve(bytes_of(matrix));
    workspace_ = stream.allocate<char>(all.end());
    for (const Matrix& matrix : matrices) {
      if (matrix.is_needed) matrix.data = workspace_ + placed.reserve(bytes_of(matrix));
    }
  }

  void* advance(void* data, int64_t elements) const {
    return static_cast<char*>(data) + elements * size_of(problem.dtype);
  }

  void clear(const std::optional<TensorView>& tensor) const {
    if (tensor) clear(tensor->data, tensor->numel());
  }

  // With no terms, it clears whole rows of the result.
  void multiply(void* result, int64_t result_stride, std::array<int64_t, 3> rows_terms_columns,
                const DenseOperand& left, const DenseOperand& right) {
    const auto [result_rows, terms, columns] = rows_terms_columns;
    if (result_rows == 0 || columns == 0) return;
    if (terms == 0) return clear(result, result_rows * result_stride);
    sm80::multiply({.dtype = problem.dtype,
                    .rows = result_rows,
                    .columns = columns,
                    .terms = terms,
                    .left = left,
                    .right = right,
                    .result = result,
                    .result_stride = result_stride},
                   problem, workspace_, stream);
  }

  // A weight's gradient: the sum over all rows of left^T right.
  void sum_outer_products(void* result, DenseOperand left, int64_t left_columns, const void* right,
                          int64_t right_columns) {
    left.transposed = true;
    multiply(result, right_columns, {left_columns, rows, right_columns}, left,
             {right, right_columns});
  }

  const Problem problem;
  const int64_t rows;
  const int64_t gate_stride;
  const runtime::CallStream stream;

 private:
  void clear(void* data, int64_t elements) const {
    runtime::fill_bytes(data, 0, elements * size_of(problem.dtype), stream);
  }

  char* workspace_ = nullptr;
};

void find_weight_gradients(Call& call, const Layer& layer, const BackwardArguments& operands,
                           const Gradients& gradients) {
  const Problem& problem = call.problem;
  const int64_t gates = problem.gates() * problem.hidden;
  const DenseOperand gates_gradient{operands.gates_gradient, call.gate_stride};
  if (gradients.input) {
    call.multiply(gradients.input->data, problem.inputs, {call.rows, gates, problem.inputs},
                  gates_gradient, {layer.input_weight.data, problem.inputs});
  }
  if (gradients.input_weight) {
    call.sum_outer_products(gradients.input_weight->data, gates_gradient, gates, layer.input.data,
                            problem.inputs);
  }
  if (gradients.hidden_weight) {
    const int64_t shared = problem.cell == Cell::kLstm ? gates : 2 * problem.hidden;
    void* result = gradients.hidden_weight->data;
    call.sum_outer_products(result, gates_gradient, shared, operands.entering_hidden,
                            problem.outputs);
    call.sum_outer_products(call.advance(result, shared * problem.outputs),
                            {call.advance(operands.gates_gradient, gates), call.gate_stride},
                            gates - shared, operands.entering_hidden, problem.outputs);
  }
  if (gradients.projection) {
    call.sum_outer_products(gradients.projection->data,
                            {operands.projected_gradient, problem.outputs}, problem.outputs,
                            operands.unprojected, problem.hidden);
  }
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_no_tensor_cores(device)) return reason;
  // cuBLASLt's limit, less room to round up.
  constexpr int64_t kMostRows = (int64_t{1} << 31) - 256;
  if (problem.steps * problem.batch > kMostRows) {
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
  StepArguments arguments{};
  describe(layer, trace, arguments);
  arguments.input_bias = data_of(layer.input_bias);
  arguments.hidden_bias = data_of(layer.hidden_bias);
  arguments.last = pointers_of(last);
  arguments.saves_gates = trace.gates.has_value();
  arguments.input = layer.input.data;
  arguments.input_weight = layer.input_weight.data;
  arguments.hidden_weight = layer.hidden_weight.data;
  arguments.inputs = static_cast<int>(problem.inputs);
  arguments.hidden = static_cast<int>(problem.hidden);

  if (takes_single_step(problem, is_aligned(arguments, 16), call.stream.info())) {
    jit::launch<step_source>(variant_of(problem, Pass::kForward),
                             {single_step_blocks(problem), kThreads, kPanelSharedBytes},
                             call.stream, &arguments);
    return;
  }
  call.allocate({{arguments.gates, call.gate_stride, !trace.gates}});
  call.multiply(arguments.gates, call.gate_stride,
                {call.rows, problem.inputs, problem.gates() * problem.hidden},
                {layer.input.data, problem.inputs},
                {layer.input_weight.data, problem.inputs, true});
  TimeLoop(layer, call.stream).run(static_cast<const ForwardArguments&>(arguments));
}

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context) {
  Call call(layer, context);
  const Problem& problem = call.problem;
  BackwardArguments arguments{};
  describe(layer, trace, arguments);
  arguments.states_gradient = pointers_of(upstream.steps);
  arguments.last_gradient = pointers_of(upstream.last);
  arguments.initial_gradient = pointers_of(gradients.initial);
  arguments.reset_states_gradient = pointers_of(gradients.reset_states);
  call.allocate(
      {{arguments.gates_gradient, call.gate_stride,
        gradients.input || gradients.input_weight || gradients.hidden_weight},
       {arguments.entering_hidden, problem.outputs, gradients.hidden_weight.has_value()},
       {arguments.unprojected, problem.hidden, gradients.projection.has_value()},
       {arguments.projected_gradient, problem.outputs, gradients.projection.has_value()}});

  call.clear(gradients.reset_states.hidden);
  call.clear(gradients.reset_states.cell);
  if (problem.batch == 0) {
    call.clear(gradients.input_bias);
    call.clear(gradients.hidden_bias);
  } else {
    TimeLoop(layer, call.stream)
        .run(arguments, data_of(gradients.input_bias), data_of(gradients.hidden_bias));
  }
  find_weight_gradients(call, layer, arguments, gradients);
}

}  // namespace keel::rnn::sm80
