// All that the forward pass does to a strip, but for the products. A time loop calls `start`, and
// then for each turn `gather`, as early as it can, and `advance`.
//
// Both take a function `publish(values)` for the operand of the next product. They call it before
// they store anything else, since other threads wait for it. When `advance` calls it, `carried` is
// already the next turn's.
#pragma once

#include "rnn/cuda/kernels/cells.cuh"

namespace keel::rnn::cuda {

// Stores a part of the state after a turn.
template <class Place>
KEEL_DEVICE void record(const Place& strip, const ForwardTensors& tensors, Part part, int turn,
                        int row, const typename Place::Wide& state) {
  strip.store(state, tensors.states.*part, row);
  if (strip.ends_at(turn)) strip.store(state, tensors.last.*part, strip.sequence());
}

// The part of the state that enters the first turn.
template <class Place>
KEEL_DEVICE auto first_state(const Place& strip, const ForwardTensors& tensors, Part part) {
  const Boundary boundary = strip.boundary_before(0);
  const auto state = strip.load(tensors.initial.*part, strip.sequence()).widened();
  record(strip, tensors, part, -1, kNoRow, state);
  return strip.trimmed(strip.cross(state, boundary, part), strip.sequence());
}

// With `kProjects`, what it publishes is the projection's operand, and not yet the hidden state.
template <class CellType, class PlaceType, bool kProjects = false>
class Forward {
 public:
  using Cell = CellType;
  using Place = PlaceType;
  using Wide = Place::Wide;
  using PassTensors = ForwardTensors;
  static constexpr bool kIsForward = true;
  static constexpr int kProducts = Cell::kGates;
  static constexpr int kOperands = 1;

  struct Inputs {
    int row;
    Boundary next;
    Place::Loaded shares[Cell::kGates];  // The input's.
  };

  struct Biases {
    Wide slots[Cell::kSlots];
  };

  KEEL_DEVICE static Biases load_biases(const ForwardTensors& tensors, const Place& strip) {
    const int row = strip.sequence() == kNoRow ? kNoRow : 0;
    typename Place::Loaded of_input[Cell::kGates];
    typename Place::Loaded of_hidden[Cell::kGates];
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      of_input[gate] = strip.load(tensors.input_bias, row, gate);
      of_hidden[gate] = strip.load(tensors.hidden_bias, row, gate);
    }
    Biases biases{};
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      biases.slots[gate] += of_input[gate].widened();
      biases.slots[Cell::slot_of_product(gate)] += of_hidden[gate].widened();
    }
    return biases;
  }

  KEEL_DEVICE Forward(const ForwardTensors& tensors, const Place& strip, const Biases& biases)
      : tensors_(tensors), strip_(strip), biases_(biases) {}

  KEEL_DEVICE Forward(const ForwardTensors& tensors, const Place& strip)
      : Forward(tensors, strip, load_biases(tensors, strip)) {}

  template <class Publish>
  KEEL_DEVICE void start(Publish publish) {
    if constexpr (!kProjects) {
      carried = first_state(strip_, tensors_, kHidden);
      publish({carried});
    }
    if constexpr (Cell::kHasCellState) carried = first_state(strip_, tensors_, kCell);
  }

  KEEL_DEVICE static void prefetch(const ForwardTensors& tensors, const Place& strip, int turn) {
    const int row = strip.row(turn);
    strip.prefetch_reset(row);
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      strip.prefetch(tensors.gates, row, gate, Cell::kSlots);
    }
  }

  KEEL_DEVICE static Inputs gather(const ForwardTensors& tensors, const Place& strip, int turn) {
    const int row = strip.row(turn);
    Inputs inputs{row, strip.boundary(row, strip.row(turn + 1))};
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      inputs.shares[gate] = strip.load(tensors.gates, inputs.row, gate, Cell::kSlots);
    }
    return inputs;
  }

  template <class Publish>
  KEEL_DEVICE void advance(int turn, const Inputs& inputs, const Wide (&products)[kProducts],
                           Publish publish) {
    Wide slots[Cell::kSlots];
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots; ++slot) slots[slot] = biases_.slots[slot];
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      slots[gate] += inputs.shares[gate].widened();
      slots[Cell::slot_of_product(gate)] += products[gate];
    }
    const Wide hidden = activate(slots);
    const Wide cell = carried;

    Wide entering = hidden;
    if (inputs.next.is_reset != 0) {  // One branch for both, since each delays the next product.
      if constexpr (!kProjects) entering = strip_.cross(hidden, inputs.next, kHidden);
      if constexpr (Cell::kHasCellState) carried = strip_.cross(cell, inputs.next, kCell);
    }
    if constexpr (!Cell::kHasCellState) carried = entering;
    publish({strip_.trimmed(entering, inputs.row)});

    if constexpr (!kProjects) record(strip_, tensors_, kHidden, turn, inputs.row, hidden);
    if constexpr (Cell::kHasCellState) record(strip_, tensors_, kCell, turn, inputs.row, cell);
    if (!tensors_.saves_gates) return;
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots && !kIsPlain<Cell>; ++slot) {
      strip_.store(slots[slot], tensors_.gates, inputs.row, slot, Cell::kSlots);
    }
  }

  Wide carried{};

 private:
  KEEL_DEVICE Wide activate(Wide (&slots)[Cell::kSlots]) {
    Wide hidden;
#pragma unroll
    for (int i = 0; i < Place::kWidth; ++i) {
      typename Place::Real unit[Cell::kSlots];
#pragma unroll
      for (int slot = 0; slot < Cell::kSlots; ++slot) unit[slot] = slots[slot][i];
      hidden[i] = Cell::advance(unit, carried[i]);
#pragma unroll
      for (int slot = 0; slot < Cell::kSlots; ++slot) slots[slot][i] = unit[slot];
    }
    return hidden;
  }

  const ForwardTensors& tensors_;
  const Place& strip_;
  Biases biases_;
};

}  // namespace keel::rnn::cuda
