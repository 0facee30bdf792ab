// From the API's tensors to the addresses that kernels take.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>

#include "base/arithmetic.h"
#include "base/view.h"
#include "keel/rnn.h"
#include "rnn/sm80/arguments.h"

namespace keel::rnn::sm80 {

inline StatePointers pointers_of(const State& state) {
  return {data_of(state.hidden), data_of(state.cell)};
}

inline void describe(const Layer& layer, const Trace& trace, LoopArguments& arguments) {
  arguments.steps = static_cast<int>(layer.input.sizes[0]);
  arguments.batch = static_cast<int>(layer.input.sizes[1]);
  arguments.reverse = layer.reverse;
  arguments.resets = static_cast<const bool*>(data_of(layer.resets));
  arguments.initial = pointers_of(layer.initial);
  arguments.reset_states = pointers_of(layer.reset_states);
  arguments.states = {trace.output.data, data_of(trace.cells)};
  arguments.gates = data_of(trace.gates);
}

inline bool are_aligned(size_t bytes, std::initializer_list<const void*> tensors,
                        std::initializer_list<StatePointers> states = {}) {
  const auto fits = [&](const void* data) { return is_aligned_to(bytes, data); };
  return std::ranges::all_of(tensors, fits) && std::ranges::all_of(states, [&](const auto& state) {
           return fits(state.hidden) && fits(state.cell);
         });
}

inline bool is_aligned(const ForwardArguments& all, size_t bytes) {
  return are_aligned(bytes, {all.gates, all.input_bias, all.hidden_bias},
                     {all.initial, all.reset_states, all.states, all.last});
}

inline bool is_aligned(const StepArguments& all, size_t bytes) {
  return is_aligned(static_cast<const ForwardArguments&>(all), bytes) &&
         are_aligned(bytes, {all.input, all.input_weight, all.hidden_weight});
}

inline bool is_aligned(const BackwardArguments& all, size_t bytes) {
  return are_aligned(bytes, {all.gates},
                     {all.initial, all.reset_states, all.states, all.states_gradient,
                      all.last_gradient, all.initial_gradient, all.reset_states_gradient});
}

}  // namespace keel::rnn::sm80
