// A plain product in one of the precision modes.
#pragma once

#include "keel/rnn.h"
#include "runtime/blas.h"

namespace keel::rnn::sm90 {

// As runtime::multiply, whose `tf32` follows from `precision`.
void multiply(runtime::DenseProduct product, Precision precision, void* workspace,
              const runtime::Stream& stream);

}  // namespace keel::rnn::sm90
