// All that the backward pass does to a strip, but for the products. A time loop calls `gather` and
// `advance` for each turn from the last to the first, and then `finish`. The weights' gradients are
// large products afterwards, for which this writes the operands.
//
// `advance` calls `publish(gradients)` with the operand of the next product, before it stores
// anything else, and with `carried` ready for the next turn. The product at a sequence's last turn,
// and what is carried into it, may be garbage.
#pragma once

#include "rnn/cuda/kernels/cells.cuh"

namespace keel::rnn::cuda {

// The gradient of a part of the state after a turn, less what comes from that step's own output.
// `from_next` is the gradient of the state that entered the next turn, across `next`.
template <class Place, class Wide>
KEEL_DEVICE Wide flow_back(const Place& strip, const BackwardTensors& tensors, Part part, int turn,
                           const Boundary& next, const Wide& from_next) {
  if (strip.ends_at(turn)) return strip.load_at_once(tensors.last_gradient.*part, strip.sequence());
  return strip.cross_back(from_next, next, tensors.reset_states_gradient.*part);
}

// Stores the gradient of a part of the initial state.
template <class Place, class Wide>
KEEL_DEVICE void deliver(const Place& strip, const BackwardTensors& tensors, Part part,
                         const Wide& from_first) {
  const Wide gradient = flow_back(strip, tensors, part, -1, strip.boundary_before(0), from_first);
  strip.store(gradient, tensors.initial_gradient.*part, strip.sequence());
}

// A part of the state after the turn before, whose row is `row`.
template <class Place>
KEEL_DEVICE auto load_previous(const Place& strip, const Tensors& tensors, Part part, int turn,
                               int row) {
  return strip.load((turn == 0 ? tensors.initial : tensors.states).*part,
                    turn == 0 ? strip.sequence() : row);
}

// With `kProjects`, its product is the gradient of the projection's operand.
template <class CellType, class PlaceType, bool kProjects = false>
class Backward {
 public:
  using Cell = CellType;
  using Place = PlaceType;
  using Wide = Place::Wide;
  using PassTensors = BackwardTensors;
  static constexpr bool kIsForward = false;
  static constexpr int kProducts = 1;
  static constexpr int kOperands = Cell::kGates;

  struct Inputs {
    int row;
    Boundary before;
    Boundary next;
    Place::Loaded slots[Cell::kSlots];
    Place::Loaded state_after;
    Place::Loaded previous_hidden;
    Place::Loaded previous_cell;
    Place::Loaded hidden_upstream;
  };

  KEEL_DEVICE Backward(const BackwardTensors& tensors, const Place& strip)
      : tensors_(tensors), strip_(strip) {}

  KEEL_DEVICE static void prefetch(const BackwardTensors& tensors, const Place& strip, int turn) {
    const int row = strip.row(turn);
    const int previous = strip.row(turn - 1);
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots && !kIsPlain<Cell>; ++slot) {
      strip.prefetch(tensors.gates, row, slot, Cell::kSlots);
    }
    strip.prefetch_reset(previous);
    strip.prefetch(tensors.states_gradient.hidden, row);
    strip.prefetch(tensors.states.hidden, previous);
    if constexpr (Cell::kHasCellState) strip.prefetch(tensors.states.cell, previous);
  }

  KEEL_DEVICE static Inputs gather(const BackwardTensors& tensors, const Place& strip, int turn) {
    const int previous = strip.row(turn - 1);
    const int row = strip.row(turn);
    const int next = strip.row(turn + 1);
    Inputs inputs{row, strip.boundary(previous, row), strip.boundary(row, next)};
#pragma unroll
    for (int slot = 0; slot < Cell::kSlots && !kIsPlain<Cell>; ++slot) {
      inputs.slots[slot] = strip.load(tensors.gates, inputs.row, slot, Cell::kSlots);
    }
    if constexpr (kIsPlain<Cell>)
      inputs.state_after = strip.load(tensors.states.hidden, inputs.row);
    if constexpr (Cell::kHasCellState) {
      inputs.state_after = strip.load(tensors.states.cell, inputs.row);
      inputs.previous_cell = load_previous(strip, tensors, kCell, turn, previous);
    }
    if constexpr (!kProjects) {
      inputs.previous_hidden = load_previous(strip, tensors, kHidden, turn, previous);
      inputs.hidden_upstream = strip.load(tensors.states_gradient.hidden, inputs.row);
    }
    return inputs;
  }

  // Leaves the gradients of the slots' sums in `gradients`.
  template <class Publish>
  KEEL_DEVICE void advance(int turn, const Inputs& inputs, const Wide (&products)[kProducts],
                           Publish publish) {
    Wide d_hidden = with_carried(products[0]);
    Wide hidden = inputs.previous_hidden.widened();
    Wide cell = inputs.previous_cell.widened();
    // Most turns skip all of this, and each branch would delay the next product.
    if (strip_.ends_at(turn) | ((inputs.before.is_reset | inputs.next.is_reset) != 0) |
        (Cell::kHasCellState && tensors_.states_gradient.cell != nullptr)) {
      if constexpr (!kProjects) {
        d_hidden = flow_back(strip_, tensors_, kHidden, turn, inputs.next, d_hidden);
        hidden = strip_.cross(hidden, inputs.before, kHidden);
      }
      if constexpr (Cell::kHasCellState) {
        carried = flow_back(strip_, tensors_, kCell, turn, inputs.next, carried);
        // Only `all_states` has this gradient, so it is not worth registers while the product runs.
        if (const void* upstream = tensors_.states_gradient.cell) {
          carried += strip_.load(upstream, inputs.row).widened();
        }
        cell = strip_.cross(cell, inputs.before, kCell);
      }
    }
    if constexpr (!kProjects) d_hidden += inputs.hidden_upstream.widened();
    differentiate(inputs, Cell::kHasCellState ? cell : hidden, d_hidden);

    Wide operands[kOperands];
#pragma unroll
    for (int gate = 0; gate < kOperands; ++gate) {
      operands[gate] = gradients[Cell::slot_of_product(gate)];
    }
    publish(operands);

#pragma unroll
    for (int slot = 0; slot < Cell::kSlots; ++slot) {
      strip_.store(gradients[slot], tensors_.gates_gradient, inputs.row, slot, Cell::kSlots);
    }
    if constexpr (kProjects) {
      strip_.store(unprojected(inputs), tensors_.unprojected, inputs.row);
    } else {
      strip_.store(hidden, tensors_.entering_hidden, inputs.row);
    }
  }

  // Takes the product of the first turn's gradients.
  KEEL_DEVICE void finish(const Wide& product) const {
    if constexpr (!kProjects) deliver(strip_, tensors_, kHidden, with_carried(product));
    if constexpr (Cell::kHasCellState) deliver(strip_, tensors_, kCell, carried);
  }

  Wide carried{};
  Wide gradients[Cell::kSlots];

 private:
  KEEL_DEVICE Wide with_carried(Wide product) const {
    if constexpr (kSame<Cell, Gru>) product += carried;
    return product;
  }

  KEEL_DEVICE void differentiate(const Inputs& inputs, const Wide& entered, const Wide& d_hidden) {
    const Wide state_after = inputs.state_after.widened();
#pragma unroll
    for (int i = 0; i < Place::kWidth; ++i) {
      typename Place::Real unit[Cell::kSlots];
#pragma unroll
      for (int slot = 0; slot < Cell::kSlots; ++slot) unit[slot] = inputs.slots[slot].widened()[i];
      Cell::differentiate(unit, {entered[i], state_after[i]}, d_hidden[i], carried[i]);
#pragma unroll
      for (int slot = 0; slot < Cell::kSlots; ++slot) gradients[slot][i] = unit[slot];
    }
#pragma unroll
    for (Wide& gradient : gradients) gradient = strip_.trimmed(gradient, inputs.row);
  }

  KEEL_DEVICE static Wide unprojected(const Inputs& inputs) {
    Wide values = inputs.slots[3].widened();
#pragma unroll
    for (int i = 0; i < Place::kWidth; ++i) values[i] *= squash(inputs.state_after.widened()[i]);
    return values;
  }

  const BackwardTensors& tensors_;
  const Place& strip_;
};

}  // namespace keel::rnn::cuda
