// Advantage estimates for reinforcement learning, each as one scan from the last step to the first.
//
// Wrong arguments throw std::invalid_argument. Tensors may have any strides. The floats share one
// dtype: float32, float64, bfloat16 or float16. Arithmetic is at least float32.
#pragma once

#include <optional>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::rnn {

// A number, or in its place a float32 or float64 tensor with no dimensions, which is on the CPU or
// beside the rollout.
struct Factor {
  double value = 0;
  std::optional<TensorView> tensor;
};

// The other tensors have the shape of `state_value`, but for sizes of 1, which are broadcast.
struct Rollout {
  TensorView state_value;
  TensorView next_state_value;
  TensorView reward;
  TensorView done;        // bool. Nothing passes from later steps to this one, NaN or not.
  TensorView terminated;  // bool. Implies `done`, and the next state is worth nothing.
  int time_dim = 0;       // Not negative.
};

// The caller allocates both, in the shape of `state_value`.
struct Estimates {
  TensorView advantage;
  TensorView value_target;
};

void gae(const Rollout& rollout, const Factor& gamma, const Factor& lambda,
         const Estimates& estimates, const Context& context);

// The actions' log-probabilities under the learner's policy and under the one that acted.
struct Policies {
  TensorView log_pi;
  TensorView log_mu;
  Factor rho_threshold;
  Factor c_threshold;
};

void vtrace(const Rollout& rollout, const Factor& gamma, const Policies& policies,
            const Estimates& estimates, const Context& context);

}  // namespace keel::rnn
