// One layer and direction of an LSTM, a GRU or a plain RNN, with resets, in torch.nn's conventions.
//
// Wrong arguments throw std::invalid_argument. The caller allocates every tensor, and all are
// contiguous. But for `resets` they share one dtype: float32, bfloat16, float16 or float64. Sums
// and the running state are at least float32.
//
// Sizes: T steps, B sequences, I inputs, H hidden units, G gates (4, 3 or 1), and P outputs, which
// is H unless the layer projects. Where a shape starts with T, B, it starts with B, T under
// `batch_first`, and with the one dimension of all real steps under `batch_sizes`.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::rnn {

enum class Cell : uint8_t { kLstm, kGru, kTanh, kRelu };

constexpr int gates_of(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

// How many numbers `Trace::gates` has for each hidden unit.
constexpr int slots_of(Cell cell) { return gates_of(cell) == 1 ? 1 : 4; }

// How a GPU multiplies float32 matrices. The CPU is always exact, and other types have one way.
enum class Precision : uint8_t { kIeee, kTf32x3, kTf32 };

// A missing part is zero where it is read, and not wanted where it is written. Only an LSTM has a
// `cell`.
struct State {
  std::optional<TensorView> hidden;  // [..., P]
  std::optional<TensorView> cell;    // [..., H]
};

struct Layer {
  Cell cell = Cell::kLstm;
  Precision precision = Precision::kIeee;
  bool reverse = false;

  TensorView input;                       // [T, B, I]
  TensorView input_weight;                // [G H, I]
  TensorView hidden_weight;               // [G H, P]
  std::optional<TensorView> input_bias;   // [G H]
  std::optional<TensorView> hidden_bias;  // [G H]
  std::optional<TensorView> projection;   // [P, H], for an LSTM

  State initial;  // [B, ...]
  // resets[t] is a boundary between steps t - 1 and t. The state that would cross it, either way,
  // is dropped, NaN or not, and reset_states[t] enters instead. Going forward, resets[0] so
  // replaces `initial`. In reverse it does nothing.
  std::optional<TensorView> resets;  // bool [T, B]
  State reset_states;                // [T, B, ...], read only at the boundaries

  bool batch_first = false;
  // For packed sequences, as in torch: step t is a row for each of the first batch_sizes[t]
  // sequences. The sizes are in host memory, are positive, and never increase.
  std::span<const int64_t> batch_sizes{};
};

// What the forward pass leaves. The backward pass needs all of it, and changes none.
struct Trace {
  TensorView output;                // [T, B, P], the hidden state after each step
  std::optional<TensorView> cells;  // [T, B, H], an LSTM's cell state after each step
  std::optional<TensorView> gates;  // [T, B, slots_of(cell) H], in the back end's own form
};

// `last` is [B, ...]. With no steps it is `initial`.
void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context);

// Gradients of what `forward` wrote.
struct Upstream {
  State steps;  // Of `output` and `cells`.
  State last;
};

// Those that are present are overwritten, in full.
struct Gradients {
  std::optional<TensorView> input;
  std::optional<TensorView> input_weight;
  std::optional<TensorView> hidden_weight;
  std::optional<TensorView> input_bias;
  std::optional<TensorView> hidden_bias;
  std::optional<TensorView> projection;
  State initial;
  State reset_states;
};

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context);

}  // namespace keel::rnn
