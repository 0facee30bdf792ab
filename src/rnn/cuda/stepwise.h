// The loop that takes every layer: for each step a plain product, and then a launch for the cell.
#pragma once

#include "rnn/cuda/call.h"

namespace keel::rnn::cuda::stepwise {

void run(const Call& call, const ForwardTensors& tensors);
void run(const Call& call, const BackwardTensors& tensors);

}  // namespace keel::rnn::cuda::stepwise
