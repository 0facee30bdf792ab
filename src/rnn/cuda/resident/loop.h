// The loop for layers whose recurrent weights fit the device's registers. See kernels/loop.cuh.
#pragma once

#include <tuple>

#include "jit/compile.h"
#include "rnn/cuda/call.h"
#include "rnn/cuda/resident/plan.h"

namespace keel::rnn::cuda::resident {

struct Variant {
  Cell cell;
  DType dtype;
  Tiling tiling;
  bool aligned;

  auto key() const {
    return std::tie(cell, dtype, aligned, tiling.is_forward, tiling.hidden, tiling.units,
                    tiling.rows, tiling.splits);
  }
  auto operator<=>(const Variant& other) const { return key() <=> other.key(); }
  bool operator==(const Variant& other) const { return key() == other.key(); }
};

jit::Source loop_source(const Variant& variant, const runtime::DeviceInfo& device);

void run(const Plan& plan, const Call& call, const ForwardTensors& tensors);

// Returns the biases' gradients in parts, if it `sums_biases`.
BiasSums run(const Plan& plan, const Call& call, const BackwardTensors& tensors, bool sums_biases);

}  // namespace keel::rnn::cuda::resident
