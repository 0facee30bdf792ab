// The Hopper loop for steps that are large products: a launch for each. See kernels/step.cuh.
#pragma once

#include <compare>

#include "jit/compile.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/source.h"
#include "rnn/sm90/plan.h"

namespace keel::rnn::sm90::steps {

struct Variant {
  cuda::StripVariant strip;
  int units = 0;

  auto operator<=>(const Variant&) const = default;
};

jit::Source step_source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const Plan& plan, const cuda::Call& call, const cuda::ForwardTensors& tensors);
void run(const Plan& plan, const cuda::Call& call, const cuda::BackwardTensors& tensors);

}  // namespace keel::rnn::sm90::steps
