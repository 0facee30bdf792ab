// A plain product in one of the precision modes.
#pragma once

#include "rnn/problem.h"
#include "runtime/blas.h"

namespace keel::rnn::sm80 {

// As runtime::multiply, whose `tf32` follows from the problem's precision.
void multiply(runtime::DenseProduct product, const Problem& problem, void* workspace,
              const runtime::Stream& stream);

}  // namespace keel::rnn::sm80
