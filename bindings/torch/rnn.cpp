// The private operators of recurrent layers, under the public ones in
// python/torchkeel/rnn/_operators.py.
#include "keel/rnn.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "base/argument.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/view.h"
#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

rnn::Cell cell_named(const std::string& name) {
  if (name == "LSTM") return rnn::Cell::kLstm;
  if (name == "RNN_TANH") return rnn::Cell::kTanh;
  if (name == "RNN_RELU") return rnn::Cell::kRelu;
  require(name == "GRU", "rnn: cell must be 'LSTM', 'GRU', 'RNN_TANH' or 'RNN_RELU', got '{}'",
          name);
  return rnn::Cell::kGru;
}

rnn::Precision precision_named(const std::string& name) {
  if (name == "ieee") return rnn::Precision::kIeee;
  if (name == "tf32") return rnn::Precision::kTf32;
  require(name == "tf32x3", "rnn: precision must be 'ieee', 'tf32x3' or 'tf32', got '{}'", name);
  return rnn::Precision::kTf32x3;
}

// torch's states are [layers, B, size]. A view of one taken in Python would cost microseconds.
std::optional<TensorView> of_layer(const MaybeTensor& tensor, int64_t layer, int64_t layers) {
  std::optional<TensorView> result = view(tensor);
  if (!result) return result;
  require(result->rank == 3 && result->sizes[0] == layers,
          "rnn: a first or last state must have shape [{}, batch, size], got {}", layers,
          sizes_of(*result));
  result->data =
      static_cast<std::byte*>(result->data) + layer * result->strides[0] * size_of(result->dtype);
  std::shift_left(result->sizes.begin(), result->sizes.end(), 1);
  std::shift_left(result->strides.begin(), result->strides.end(), 1);
  result->rank = 2;
  return result;
}

rnn::State state_of(const MaybeTensor& hidden, const MaybeTensor& cell, int64_t layer = 0,
                    int64_t layers = 1) {
  return {.hidden = of_layer(hidden, layer, layers), .cell = of_layer(cell, layer, layers)};
}

// The next two are in the dtype and on the device of a layer's input. [layers, B, size].
Tensor allocate_states(const rnn::Layer& layer, int64_t layers, int64_t size) {
  const TensorView& input = layer.input;
  const int64_t batch =
      layer.batch_sizes.empty() ? input.sizes[layer.batch_first ? 0 : 1] : layer.batch_sizes[0];
  const std::array sizes{layers, batch, size};
  return allocate(contiguous_layout(input.dtype, input.device, sizes), "states");
}

// A row for each of the input's.
Tensor allocate_rows(const rnn::Layer& layer, int64_t size) {
  const TensorView& input = layer.input;
  auto sizes = input.sizes;
  const int rank = layer.batch_sizes.empty() ? 3 : 2;
  sizes.at(rank - 1) = size;
  return allocate(contiguous_layout(input.dtype, input.device, std::span(sizes).first(rank)),
                  "states");
}

std::span<const int64_t> sizes_in(const MaybeTensor& batch_sizes) {
  if (!batch_sizes) return {};
  const TensorView sizes = view(*batch_sizes);
  const Argument argument("rnn", "batch_sizes", sizes);
  argument.has_dimensions(1, "[steps]").has_dtype(DType::kInt64).is_on(Device{}).is_contiguous();
  if (argument.is_empty()) argument.reject("have a step, got shape {}", argument.sizes());
  return {static_cast<const int64_t*>(sizes.data), static_cast<size_t>(sizes.sizes[0])};
}

rnn::Layer layer_of(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                    const MaybeTensor& bias_ih, const MaybeTensor& bias_hh,
                    const MaybeTensor& weight_hr, const MaybeTensor& h_0, const MaybeTensor& c_0,
                    const MaybeTensor& h_reset, const MaybeTensor& c_reset,
                    const MaybeTensor& resets, const std::string& cell,
                    const std::string& precision, bool reverse, bool batch_first,
                    const MaybeTensor& batch_sizes) {
  return {.cell = cell_named(cell),
          .precision = precision_named(precision),
          .reverse = reverse,
          .input = view(input),
          .input_weight = view(weight_ih),
          .hidden_weight = view(weight_hh),
          .input_bias = view(bias_ih),
          .hidden_bias = view(bias_hh),
          .projection = view(weight_hr),
          .initial = state_of(h_0, c_0),
          .resets = view(resets),
          .reset_states = {view(h_reset), view(c_reset)},
          .batch_first = batch_first,
          .batch_sizes = sizes_in(batch_sizes)};
}

// The output, each step's cell state, the last hidden and cell states, and the gates. They are
// allocated here, since a step of a rollout would notice the microseconds that Python takes.
std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> rnn_forward(
    const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
    const MaybeTensor& bias_ih, const MaybeTensor& bias_hh, const MaybeTensor& weight_hr,
    const MaybeTensor& h_0, const MaybeTensor& c_0, const MaybeTensor& h_reset,
    const MaybeTensor& c_reset, const MaybeTensor& resets, const std::string& cell,
    const std::string& precision, bool reverse, bool all_states, bool for_backward,
    bool batch_first, const MaybeTensor& batch_sizes) {
  const rnn::Layer layer =
      layer_of(input, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, h_0, c_0, h_reset, c_reset,
               resets, cell, precision, reverse, batch_first, batch_sizes);
  const bool has_cell = layer.cell == rnn::Cell::kLstm;
  const int64_t hidden = layer.hidden_weight.sizes[0] / rnn::gates_of(layer.cell);
  const int64_t outputs = layer.hidden_weight.sizes[1];
  std::tuple results{
      allocate_rows(layer, outputs),
      has_cell && (all_states || for_backward) ? allocate_rows(layer, hidden) : MaybeTensor(),
      !all_states ? allocate_states(layer, 1, outputs) : MaybeTensor(),
      has_cell && !all_states ? allocate_states(layer, 1, hidden) : MaybeTensor(),
      for_backward ? allocate_rows(layer, rnn::slots_of(layer.cell) * hidden) : MaybeTensor()};
  const auto& [output, cells, h_n, c_n, gates] = results;
  rnn::forward(layer, {view(output), view(cells), view(gates)}, state_of(h_n, c_n),
               CallScope(layer.input.device).context());
  return results;
}

// Layers that follow each other in one direction, with no projection and no backward pass.
// `weights` has those of each layer in torch's order. Returns the output and the last states.
std::tuple<Tensor, MaybeTensor, MaybeTensor> run_stack(
    const Tensor& input, const std::vector<Tensor>& weights, bool has_bias, const MaybeTensor& h_0,
    const MaybeTensor& c_0, const MaybeTensor& resets, const std::string& cell,
    const std::string& precision, bool batch_first) {
  const int64_t each = has_bias ? 4 : 2;
  const int64_t layers = std::ssize(weights) / each;
  const int64_t hidden = view(weights.at(1)).sizes[1];
  Tensor sequence = input;
  MaybeTensor h_n;
  MaybeTensor c_n;
  for (int64_t number = 0; number < layers; ++number) {
    const auto own = std::span(weights).subspan(number * each);
    const auto bias = [&](int place) { return has_bias ? own[place] : MaybeTensor(); };
    rnn::Layer layer = layer_of(sequence, own[0], own[1], bias(2), bias(3), {}, {}, {}, {}, {},
                                resets, cell, precision, /*reverse=*/false, batch_first, {});
    layer.initial = state_of(h_0, c_0, number, layers);
    if (number == 0) h_n = allocate_states(layer, layers, hidden);
    if (number == 0 && layer.cell == rnn::Cell::kLstm) c_n = allocate_states(layer, layers, hidden);
    const Tensor output = allocate_rows(layer, hidden);
    rnn::forward(layer, {view(output), {}, {}}, state_of(h_n, c_n, number, layers),
                 CallScope(layer.input.device).context());
    sequence = output;
  }
  return {sequence, h_n, c_n};
}

void rnn_backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                  const MaybeTensor& bias_ih, const MaybeTensor& bias_hh,
                  const MaybeTensor& weight_hr, const MaybeTensor& h_0, const MaybeTensor& c_0,
                  const MaybeTensor& h_reset, const MaybeTensor& c_reset, const MaybeTensor& resets,
                  const std::string& cell, const std::string& precision, bool reverse,
                  bool batch_first, const MaybeTensor& batch_sizes, const Tensor& output,
                  const MaybeTensor& cells, const Tensor& gates, const MaybeTensor& grad_output,
                  const MaybeTensor& grad_cells, const MaybeTensor& grad_h_n,
                  const MaybeTensor& grad_c_n, MaybeTensor& grad_input, MaybeTensor& grad_weight_ih,
                  MaybeTensor& grad_weight_hh, MaybeTensor& grad_bias_ih, MaybeTensor& grad_bias_hh,
                  MaybeTensor& grad_weight_hr, MaybeTensor& grad_h_0, MaybeTensor& grad_c_0,
                  MaybeTensor& grad_h_reset, MaybeTensor& grad_c_reset) {
  const rnn::Upstream upstream{.steps = {view(grad_output), view(grad_cells)},
                               .last = state_of(grad_h_n, grad_c_n)};
  const rnn::Gradients gradients{.input = view(grad_input),
                                 .input_weight = view(grad_weight_ih),
                                 .hidden_weight = view(grad_weight_hh),
                                 .input_bias = view(grad_bias_ih),
                                 .hidden_bias = view(grad_bias_hh),
                                 .projection = view(grad_weight_hr),
                                 .initial = state_of(grad_h_0, grad_c_0),
                                 .reset_states = {view(grad_h_reset), view(grad_c_reset)}};
  rnn::backward(
      layer_of(input, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, h_0, c_0, h_reset, c_reset,
               resets, cell, precision, reverse, batch_first, batch_sizes),
      {view(output), view(cells), view(gates)}, upstream, gradients, CallScope(input).context());
}

}  // namespace

KEEL_REGISTER(as_operator<rnn_forward>("_rnn"), as_operator<run_stack>("_rnn_stack"),
              as_operator<rnn_backward>("_rnn_backward_into"))

}  // namespace keel::torch_binding
