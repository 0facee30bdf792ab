// The Hopper loop for large batches of modest layers. See kernels/rows.cuh.
#pragma once

#include <compare>

#include "jit/compile.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/source.h"

namespace keel::rnn::sm90::rows {

struct Variant {
  cuda::StripVariant strip;
  int hidden = 0;

  auto operator<=>(const Variant&) const = default;
};

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const cuda::Call& call, const cuda::ForwardTensors& tensors);

// Returns the biases' gradients in parts, if it `sums_biases`.
cuda::BiasSums run(const cuda::Call& call, const cuda::BackwardTensors& tensors, bool sums_biases);

}  // namespace keel::rnn::sm90::rows
