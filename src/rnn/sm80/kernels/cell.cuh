// One step of an LSTM or a GRU, element by element.
#pragma once

#include "rnn/sm80/kernels/site.cuh"

namespace keel::rnn::sm80 {

template <bool kLstm, class Place>
struct Cell {
  static constexpr int kGates = kLstm ? 4 : 3;

  // A GRU keeps the hidden state's share of its third gate apart, in the fourth place.
  KEEL_DEVICE static constexpr int place_of_hidden_share(int gate) {
    return !kLstm && gate == 2 ? 3 : gate;
  }

  struct Biases {
    Place::Loaded input[kGates];
    Place::Loaded hidden[kGates];
  };

  template <class AnySite>
  KEEL_DEVICE static Biases load_biases(const AnySite& site,
                                        const cuda::ForwardTensors& arguments) {
    Biases biases;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      biases.input[gate] = site.load_bias(arguments.input_bias, gate);
      biases.hidden[gate] = site.load_bias(arguments.hidden_bias, gate);
    }
    return biases;
  }

  // `gates` holds the products. `carried` is an LSTM's cell, or a GRU's hidden state.
  KEEL_DEVICE void advance(const Biases& biases, const Patch& carried) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      gates[gate] += Place::spread(biases.input[gate]);
      gates[place_of_hidden_share(gate)] += Place::spread(biases.hidden[gate]);
    }
    if constexpr (kLstm) {
      auto& [input, forget, candidate, output] = gates;
      input = sigmoid(input);
      forget = sigmoid(forget);
      candidate = tanh(candidate);
      output = sigmoid(output);
      cell = forget * carried + input * candidate;
      hidden = output * tanh(cell);
    } else {
      auto& [reset, update, candidate, recurrent] = gates;
      reset = sigmoid(reset);
      update = sigmoid(update);
      candidate = tanh(candidate + reset * recurrent);
      hidden = candidate + update * (carried - candidate);
    }
  }

  KEEL_DEVICE void save_gates(const Place& site, const cuda::ForwardTensors& arguments,
                              int time) const {
    if (!arguments.saves_gates) return;
#pragma unroll
    for (int gate = 0; gate < kSavedGates; ++gate) {
      site.store(gates[gate], arguments.gates, time, gate, kSavedGates);
    }
  }

  Patch gates[kSavedGates];
  Patch hidden;
  Patch cell;
};

}  // namespace keel::rnn::sm80
