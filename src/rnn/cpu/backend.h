// Recurrent layers on the CPU. Arguments are validated, and only T, B and I may be zero.
//
// Steps are taken a window at a time. What does not depend on the state (the input's product, and
// the gradients of the input and the weights) is one large product for the whole window. Results do
// not depend on the number of threads. `Trace::gates` holds the gates before their activations.
#pragma once

#include "keel/rnn.h"

namespace keel::rnn::cpu {

void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context);

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context);

}  // namespace keel::rnn::cpu
