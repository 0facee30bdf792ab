// The cells' equations and their derivatives, for one unit.
//
// A cell has `kGates` products with the hidden state, and keeps `kSlots` numbers for the backward
// pass. `carried` is the state that goes round the product: an LSTM's cell state, or a GRU's hidden
// state. `differentiate` replaces the slots by the gradients of their sums.
#pragma once

#include "rnn/cuda/kernels/strip.cuh"

namespace keel::rnn::cuda {

KEEL_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
KEEL_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

KEEL_DEVICE float squash(float x) { return tanhf(x); }
KEEL_DEVICE double squash(double x) { return tanh(x); }

// The derivatives, from the functions' results.
KEEL_DEVICE auto sigmoid_slope(auto result) { return result * (1 - result); }
KEEL_DEVICE auto squash_slope(auto result) { return 1 - result * result; }

// What a derivative needs besides the slots. `carried` is the one that entered the step.
template <class Real>
struct Recalled {
  Real carried;
  Real state_after;  // An LSTM's cell state, or a plain cell's hidden state.
};

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr int kSlots = 4;
  static constexpr bool kHasCellState = true;

  KEEL_DEVICE static constexpr int slot_of_product(int gate) { return gate; }

  // From the slots' sums to their activations. Returns the hidden state.
  template <class Real>
  KEEL_DEVICE static Real advance(Real (&slots)[kSlots], Real& carried) {
    auto& [input, forget, candidate, output] = slots;
    input = sigmoid(input);
    forget = sigmoid(forget);
    candidate = squash(candidate);
    output = sigmoid(output);
    carried = forget * carried + input * candidate;
    return output * squash(carried);
  }

  template <class Real>
  KEEL_DEVICE static void differentiate(Real (&slots)[kSlots], Recalled<Real> recalled,
                                        Real d_hidden, Real& d_carried) {
    const auto [input, forget, candidate, output] = slots;
    const Real squashed = squash(recalled.state_after);
    const Real d_cell = d_carried + d_hidden * output * squash_slope(squashed);
    slots[0] = d_cell * candidate * sigmoid_slope(input);
    slots[1] = d_cell * recalled.carried * sigmoid_slope(forget);
    slots[2] = d_cell * input * squash_slope(candidate);
    slots[3] = d_hidden * squashed * sigmoid_slope(output);
    d_carried = d_cell * forget;
  }
};

struct Gru {
  static constexpr int kGates = 3;
  static constexpr int kSlots = 4;
  static constexpr bool kHasCellState = false;

  // The reset gate scales only the hidden state's share of the third gate, so that stays apart.
  KEEL_DEVICE static constexpr int slot_of_product(int gate) { return gate == 2 ? 3 : gate; }

  template <class Real>
  KEEL_DEVICE static Real advance(Real (&slots)[kSlots], Real& carried) {
    auto& [reset, update, candidate, recurrent] = slots;
    reset = sigmoid(reset);
    update = sigmoid(update);
    candidate = squash(candidate + reset * recurrent);
    return candidate + update * (carried - candidate);
  }

  template <class Real>
  KEEL_DEVICE static void differentiate(Real (&slots)[kSlots], Recalled<Real> recalled,
                                        Real d_hidden, Real& d_carried) {
    const auto [reset, update, candidate, recurrent] = slots;
    const Real d_candidate = d_hidden * (1 - update) * squash_slope(candidate);
    slots[0] = d_candidate * recurrent * sigmoid_slope(reset);
    slots[1] = d_hidden * (recalled.carried - candidate) * sigmoid_slope(update);
    slots[2] = d_candidate;
    slots[3] = d_candidate * reset;
    d_carried = d_hidden * update;
  }
};

// Its output is all that its derivative needs.
template <bool kRelu>
struct Plain {
  static constexpr int kGates = 1;
  static constexpr int kSlots = 1;
  static constexpr bool kHasCellState = false;

  KEEL_DEVICE static constexpr int slot_of_product(int gate) { return gate; }

  template <class Real>
  KEEL_DEVICE static Real advance(Real (&slots)[kSlots], Real& /*carried*/) {
    if constexpr (kRelu) return slots[0] <= 0 ? 0 : slots[0];  // A NaN stays.
    return squash(slots[0]);
  }

  template <class Real>
  KEEL_DEVICE static void differentiate(Real (&slots)[kSlots], Recalled<Real> recalled,
                                        Real d_hidden, Real& /*d_carried*/) {
    if constexpr (kRelu) {
      slots[0] = recalled.state_after <= 0 ? 0 : d_hidden;
    } else {
      slots[0] = d_hidden * squash_slope(recalled.state_after);
    }
  }
};

using Tanh = Plain<false>;
using Relu = Plain<true>;

template <class Cell>
inline constexpr bool kIsPlain = Cell::kGates == 1;

}  // namespace keel::rnn::cuda
