// What the host tells every time loop. NVRTC compiles this too, so it includes nothing.
#pragma once

namespace keel::rnn::cuda {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;

struct StatePointers {
  void* hidden;
  void* cell;
};

using Part = void* StatePointers::*;
inline constexpr Part kHidden = &StatePointers::hidden;
inline constexpr Part kCell = &StatePointers::cell;

// Tensors are as in keel/rnn.h, and null where they are missing.
struct Tensors {
  int steps;
  int batch;
  int hidden;
  int outputs;
  bool reverse;

  // Step t of sequence b is row t * step_stride + b * sequence_stride, or packed, starts[t] + b.
  int step_stride;
  int sequence_stride;
  const int* starts;
  const int* lengths;  // Of packed sequences.

  const bool* resets;
  StatePointers initial;
  StatePointers reset_states;
  StatePointers states;
  void* gates;
};

struct ForwardTensors : Tensors {
  const void* input_bias;
  const void* hidden_bias;
  StatePointers last;
  bool saves_gates;  // Over the input's share of them, which `gates` holds at first.
};

struct BackwardTensors : Tensors {
  StatePointers states_gradient;
  StatePointers last_gradient;
  StatePointers initial_gradient;
  StatePointers reset_states_gradient;

  // The operands of the weights' gradients, for every step.
  void* gates_gradient;  // A GRU's fourth is that of the hidden state's share of its third.
  void* entering_hidden;
  void* unprojected;
  void* projected_gradient;

  // Whether anything needs the gradient of the state that enters the first step.
  constexpr bool wants_start() const {
    return initial_gradient.hidden != nullptr || initial_gradient.cell != nullptr ||
           reset_states_gradient.hidden != nullptr || reset_states_gradient.cell != nullptr;
  }
};

// A launch that takes one turn. A sequence's turns are its steps in the order that the forward pass
// takes them, and turn -1 stands for the initial state.
struct Turn {
  int number;
  int sequences;  // The first so many take part.
  void* carried;  // [batch, hidden rounded up to 4], as sums, from one launch to the next.
};

template <class PassTensors>
struct StepwiseArguments : PassTensors {
  Turn turn;
  const void* products;  // A row for each sequence, from the product before this launch.
  void* operands;        // The same, for the product after it.
};

// A launch's parameters hold 4 KiB.
inline constexpr int kStepsPerTable = 1000;

// Some of the steps of a packed batch.
struct TableArguments {
  int* starts;
  int* lengths;
  int first_step;
  int steps;
  int own_starts[kStepsPerTable + 1];  // NOLINT(*-avoid-c-arrays): NVRTC has no <array>.
};

inline constexpr int kSummedColumns = 128;  // By one thread block.

// Sums the columns of a matrix in `parts` runs of rows.
struct ColumnArguments {
  const void* matrix;
  void* sums;  // [parts, columns]
  int rows;
  int columns;
  int parts;
};

// Adds up those parts, which are the gradients of the biases.
struct BiasArguments {
  const void* sums;
  void* input_bias;
  void* hidden_bias;
  int parts;
  int hidden;
};

}  // namespace keel::rnn::cuda
