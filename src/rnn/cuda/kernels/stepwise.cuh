// What lies between two of the stepwise loop's products. A thread takes one strip.
#pragma once

#include "device/grid.cuh"
#include "rnn/cuda/kernels/turn.cuh"

namespace keel::rnn::cuda {

template <class Place>
KEEL_DEVICE Place own_strip(const Tensors& tensors, const Turn& turn, int units) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 strips = ceil_div(units, Place::kWidth);
  const u64 index = u64{blockIdx.x} * kThreads + threadIdx.x;
  const u64 sequence = index / strips;
  return {tensors, sequence < turn.sequences ? static_cast<int>(sequence) : tensors.batch,
          static_cast<int>(index - sequence * strips) * Place::kWidth, units};
}

template <class Pass>
KEEL_DEVICE void run_cells(const StepwiseArguments<typename Pass::PassTensors>& arguments) {
  const auto strip = own_strip<typename Pass::Place>(arguments, arguments.turn, arguments.hidden);
  typename Pass::Place::Loaded loaded[Pass::kProducts];
#pragma unroll
  for (int i = 0; i < Pass::kProducts; ++i) {
    loaded[i] = strip.load(arguments.products, strip.sequence(), i, Pass::kProducts);
  }
  StripTurn<Pass> turn(arguments, arguments.turn, strip);
  typename Pass::Wide products[Pass::kProducts];
#pragma unroll
  for (int i = 0; i < Pass::kProducts; ++i) products[i] = loaded[i].widened();
  turn.take(products, [&](const typename Pass::Wide(&operands)[Pass::kOperands]) {
#pragma unroll
    for (int i = 0; i < Pass::kOperands; ++i) {
      strip.store(operands[i], arguments.operands, strip.sequence(), i, Pass::kOperands);
    }
  });
}

// After the projection, whose result is the hidden state.
template <class Place>
KEEL_DEVICE void run_outputs(const StepwiseArguments<ForwardTensors>& arguments) {
  const auto strip = own_strip<Place>(arguments, arguments.turn, arguments.outputs);
  const int turn = arguments.turn.number;
  if (turn < 0) {
    strip.store(first_state(strip, arguments, kHidden), arguments.operands, strip.sequence());
    return;
  }
  const Boundary next = strip.boundary_before(turn + 1);
  const auto hidden = strip.load(arguments.products, strip.sequence()).widened();
  strip.store(strip.cross(hidden, next, kHidden), arguments.operands, strip.sequence());
  record(strip, arguments, kHidden, turn, strip.row(turn), hidden);
}

// Before the projection's derivative.
template <class Place>
KEEL_DEVICE void run_outputs(const StepwiseArguments<BackwardTensors>& arguments) {
  const auto strip = own_strip<Place>(arguments, arguments.turn, arguments.outputs);
  const int turn = arguments.turn.number;
  const auto from_next = strip.load(arguments.products, strip.sequence()).widened();
  if (turn < 0) return deliver(strip, arguments, kHidden, from_next);

  const int row = strip.row(turn);
  const auto upstream = strip.load(arguments.states_gradient.hidden, row);
  const auto previous = load_previous(strip, arguments, kHidden, turn, strip.row(turn - 1));
  const Boundary before = strip.boundary_before(turn);
  auto gradient =
      flow_back(strip, arguments, kHidden, turn, strip.boundary_before(turn + 1), from_next);
  gradient += upstream.widened();
  strip.store(gradient, arguments.operands, strip.sequence());
  strip.store(gradient, arguments.projected_gradient, row);
  strip.store(strip.cross(previous.widened(), before, kHidden), arguments.entering_hidden, row);
}

}  // namespace keel::rnn::cuda
