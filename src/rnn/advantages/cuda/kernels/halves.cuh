// The scan with its 16-bit floats, which are rounded one at a time. `pack` needs an Ampere GPU, and
// these do not.
#pragma once

#include "device/types.cuh"
#include "rnn/advantages/cuda/kernels/scan.cuh"

namespace keel::rnn::advantages::cuda {

struct Float16 : device::Float16 {
  KEEL_DEVICE explicit Float16(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
};

struct BFloat16 : device::BFloat16 {
  KEEL_DEVICE explicit BFloat16(float value) {
    const device::u32 wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
};

}  // namespace keel::rnn::advantages::cuda
