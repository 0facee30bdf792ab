// The loop for layers of up to 64 units. See kernels/loop.cuh.
#pragma once

#include <compare>
#include <optional>

#include "jit/compile.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/source.h"

namespace keel::rnn::cuda::narrow {

// In microseconds. None for a wider layer, a projection, float64 or no steps.
std::optional<double> estimate(const Problem& problem, Pass pass,
                               const runtime::DeviceInfo& device);

struct Variant {
  StripVariant strip;
  int hidden = 0;
  int teams = 1;

  auto operator<=>(const Variant&) const = default;
};

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const Call& call, const ForwardTensors& tensors);

// Returns the biases' gradients in parts, if it `sums_biases`.
BiasSums run(const Call& call, const BackwardTensors& tensors, bool sums_biases);

}  // namespace keel::rnn::cuda::narrow
