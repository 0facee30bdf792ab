// Recurrent layers on every card from Ampere on.
// Arguments are validated, and only T, B and I may be zero.
#pragma once

#include <optional>
#include <string>

#include "keel/rnn.h"
#include "rnn/problem.h"
#include "runtime/device_info.h"

namespace keel::rnn::cuda {

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device);

void forward(const Layer& layer, const Trace& trace, const State& last, const Context& context);

void backward(const Layer& layer, const Trace& trace, const Upstream& upstream,
              const Gradients& gradients, const Context& context);

}  // namespace keel::rnn::cuda
