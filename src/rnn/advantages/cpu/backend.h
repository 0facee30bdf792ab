// The scan on the CPU. A vector holds one step of neighbouring sequences.
#pragma once

#include "keel/context.h"
#include "keel/tensor.h"
#include "rnn/advantages/arguments.h"

namespace keel::rnn::advantages::cpu {

void run(const Scan& scan, DType dtype, const Context& context);

}  // namespace keel::rnn::advantages::cpu
