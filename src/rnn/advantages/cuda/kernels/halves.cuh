// The scan with its 16-bit floats. They are apart so that the host can run the scan itself.
#pragma once

#include "device/types.cuh"
#include "rnn/advantages/cuda/kernels/scan.cuh"

namespace keel::rnn::advantages::cuda {

template <class Half>
struct Rounded : Half {
  KEEL_DEVICE explicit Rounded(float value) : Half(device::round_to<Half>(value)) {}
};

using Float16 = Rounded<device::Float16>;
using BFloat16 = Rounded<device::BFloat16>;

}  // namespace keel::rnn::advantages::cuda
