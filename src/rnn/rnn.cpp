// The public functions: validate, then hand the call to the back end of the tensors' device.
#include "keel/rnn.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>

#include "base/argument.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/view.h"
#include "rnn/cpu/backend.h"
#include "rnn/problem.h"

#if KEEL_WITH_CUDA
#include "rnn/cuda/backend.h"
#include "runtime/device_info.h"
#endif

namespace keel::rnn {
namespace {

using Shape = std::initializer_list<int64_t>;

std::string_view name_of(Cell cell) {
  return cell == Cell::kLstm ? "LSTM" : cell == Cell::kGru ? "GRU" : "RNN";
}

void check_packing(std::string_view op, const Layer& layer) {
  const std::span<const int64_t> sizes = layer.batch_sizes;
  const Argument input(op, "input", layer.input);
  input.has_dimensions(2, "[rows, input_size]");
  require(!layer.batch_first, "{}: packed sequences must not be batch_first, got both", op);
  require(sizes.back() > 0 && std::ranges::is_sorted(sizes, std::greater{}),
          "{}: batch_sizes must be positive and never increase, got {}", op, sizes);
  const int64_t rows = layer.input.sizes[0];
  if (sizes[0] > rows || std::reduce(sizes.begin(), sizes.end()) != rows) {
    input.reject("have as many rows as batch_sizes add up to, got {} for {}", rows, sizes);
  }
}

// Checks the tensors that give the sizes.
Problem measure(const Layer& layer) {
  const std::string_view op = name_of(layer.cell);
  if (layer.batch_sizes.empty()) {
    Argument(op, "input", layer.input)
        .has_dimensions(
            3, layer.batch_first ? "[batch, steps, input_size]" : "[steps, batch, input_size]");
  } else {
    check_packing(op, layer);
  }
  const Argument weight(op, "weight_hh", layer.hidden_weight);
  weight.has_dimensions(2, "[gates * hidden_size, outputs]").has_dtype_in(kWideFloatsAndDouble);
  const Problem problem = problem_of(layer);
  if (weight.is_empty() || weight.sizes()[0] % problem.gates() != 0) {
    weight.reject("have a multiple of {} rows and not be empty, got shape {}", problem.gates(),
                  weight.sizes());
  }
  if (!problem.projects) weight.has_shape({weight.sizes()[0], problem.hidden});
  return problem;
}

// Holds every tensor of a call to the sizes of its layer, and the dtype and device of the weights.
class Validator {
 public:
  explicit Validator(const Layer& layer)
      : op_(name_of(layer.cell)),
        problem_(measure(layer)),
        dtype_(layer.hidden_weight.dtype),
        device_(layer.hidden_weight.device),
        rows_(layer.hidden_weight.sizes[0]),
        leading_(sizes_of(layer.input).first(layer.input.rank - 1)) {
    check_rows("input", layer.input, problem_.inputs);
    check("weight_ih", layer.input_weight, {rows_, problem_.inputs});
    check("weight_hh", layer.hidden_weight, {rows_, problem_.outputs});
    check("bias_ih", layer.input_bias, {rows_});
    check("bias_hh", layer.hidden_bias, {rows_});
    require_lstm("weight_hr", layer.projection);
    check("weight_hr", layer.projection, {problem_.outputs, problem_.hidden});
    check_state("the initial hidden state", "the initial cell state", layer.initial);
    check_steps("the hidden reset states", "the cell reset states", layer.reset_states);
    if (layer.resets) {
      Argument(op_, "resets", *layer.resets)
          .has_dtype(DType::kBool)
          .has_shape(leading_)
          .is_on(device_)
          .is_contiguous();
    }
    require(layer.resets || !is_given(layer.reset_states),
            "{}: reset states must come with resets, got none", op_);
  }

  void check_forward(const Trace& trace, const State& last) const {
    check_trace(trace);
    check_state("the last hidden state", "the last cell state", last);
  }

  void check_backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
                      const Gradients& gradients) const {
    check_trace(trace);
    require(trace.gates.has_value(), "{}: the backward pass must have the gates, got none", op_);
    require(trace.cells || problem_.cell != Cell::kLstm,
            "{}: the backward pass must have the cells, got none", op_);
    check_steps("the gradient of the output", "the gradient of the cells", upstream.steps);
    check_state("the gradient of the last hidden state", "the gradient of the last cell state",
                upstream.last);

    check_rows("the gradient of input", gradients.input, problem_.inputs);
    check("the gradient of weight_ih", gradients.input_weight, {rows_, problem_.inputs});
    check("the gradient of weight_hh", gradients.hidden_weight, {rows_, problem_.outputs});
    check("the gradient of bias_ih", gradients.input_bias, {rows_});
    check("the gradient of bias_hh", gradients.hidden_bias, {rows_});
    check("the gradient of weight_hr", gradients.projection, {problem_.outputs, problem_.hidden});
    check_state("the gradient of the initial hidden state",
                "the gradient of the initial cell state", gradients.initial);
    check_steps("the gradient of the hidden reset states", "the gradient of the cell reset states",
                gradients.reset_states);
    require(layer.projection || !gradients.projection,
            "{}: the gradient of weight_hr must come with weight_hr, got none", op_);
    require(layer.resets || !is_given(gradients.reset_states),
            "{}: the gradient of reset states must come with resets, got none", op_);
  }

 private:
  static bool is_given(const State& state) { return state.hidden || state.cell; }

  void check(std::string_view name, const TensorView& tensor, Shape shape) const {
    Argument(op_, name, tensor).has_dtype(dtype_).is_on(device_).has_shape(shape).is_contiguous();
  }

  void check(std::string_view name, const std::optional<TensorView>& tensor, Shape shape) const {
    if (tensor) check(name, *tensor, shape);
  }

  // A tensor with a row for each step of each sequence.
  void check_rows(std::string_view name, const std::optional<TensorView>& tensor,
                  int64_t size) const {
    if (leading_.size() == 1) return check(name, tensor, {leading_[0], size});
    check(name, tensor, {leading_[0], leading_[1], size});
  }

  void require_lstm(std::string_view name, const std::optional<TensorView>& tensor) const {
    if (tensor && problem_.cell != Cell::kLstm) {
      const Argument argument(op_, name, *tensor);
      argument.reject("be left out, since only an LSTM has it, got shape {}", argument.sizes());
    }
  }

  void check_state(std::string_view hidden, std::string_view cell, const State& state) const {
    check(hidden, state.hidden, {problem_.batch, problem_.outputs});
    require_lstm(cell, state.cell);
    check(cell, state.cell, {problem_.batch, problem_.hidden});
  }

  void check_steps(std::string_view hidden, std::string_view cell, const State& states) const {
    check_rows(hidden, states.hidden, problem_.outputs);
    require_lstm(cell, states.cell);
    check_rows(cell, states.cell, problem_.hidden);
  }

  void check_trace(const Trace& trace) const {
    check_steps("the output", "the cells", {.hidden = trace.output, .cell = trace.cells});
    check_rows("the gates", trace.gates, problem_.slots() * problem_.hidden);
  }

  std::string_view op_;
  Problem problem_;
  DType dtype_;
  Device device_;
  int64_t rows_;
  std::span<const int64_t> leading_;  // The input's sizes but the last.
};

struct Backend {
  decltype(&cpu::forward) forward;
  decltype(&cpu::backward) backward;
};

Backend backend_for(const Layer& layer) {
  const Device device = layer.input.device;
  if (device.kind == Device::Kind::kCpu) return {cpu::forward, cpu::backward};
  const std::string_view op = name_of(layer.cell);
#if KEEL_WITH_CUDA
  require_backend(op, "CUDA", cuda::why_not(problem_of(layer), runtime::device_info(device.index)));
  return {cuda::forward, cuda::backward};
#else
  reject_without_cuda(op, device);
#endif
}

}  // namespace

void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context) {
  Validator(layer).check_forward(trace, last);
  backend_for(layer).forward(layer, trace, last, context);
}

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context) {
  Validator(layer).check_backward(layer, trace, upstream, gradients);
  backend_for(layer).backward(layer, trace, upstream, gradients, context);
}

}  // namespace keel::rnn
