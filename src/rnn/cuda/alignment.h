// Whether the kernels may take several elements of the tensors in one access.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "rnn/cuda/arguments.h"

namespace keel::rnn::cuda {

inline bool are_aligned(size_t bytes, std::initializer_list<const void*> tensors,
                        std::initializer_list<StatePointers> states = {}) {
  const auto fits = [&](const void* data) { return is_aligned_to(bytes, data); };
  return std::ranges::all_of(tensors, fits) && std::ranges::all_of(states, [&](const auto& state) {
           return fits(state.hidden) && fits(state.cell);
         });
}

inline bool is_aligned(const ForwardTensors& all, size_t bytes) {
  return are_aligned(bytes, {all.gates, all.input_bias, all.hidden_bias},
                     {all.initial, all.reset_states, all.states, all.last});
}

inline bool is_aligned(const BackwardTensors& all, size_t bytes) {
  return are_aligned(bytes, {all.gates},
                     {all.initial, all.reset_states, all.states, all.states_gradient,
                      all.last_gradient, all.initial_gradient, all.reset_states_gradient});
}

// Whether any `width` units from a multiple of that are one access.
bool has_aligned_strips(const auto& tensors, DType dtype, int width = 4) {
  return tensors.hidden % width == 0 && tensors.outputs % width == 0 &&
         is_aligned(tensors, static_cast<size_t>(width) * size_of(dtype));
}

}  // namespace keel::rnn::cuda
