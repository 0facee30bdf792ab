// The unit of an append that rounds its tokens to float8: one element.
#pragma once

#include "attention/paging/cuda/kernels/append.cuh"
#include "device/float8.cuh"
#include "device/types.cuh"

namespace keel::attention::paging::cuda {

using namespace device;

template <class Element, class Format>
struct Quantized {
  KEEL_DEVICE static Fault store(const char* from, char* to, float scale) {
    const float value = float(*reinterpret_cast<const Element*>(from));
    const float scaled = __fdiv_rn(value, scale);
    const bool is_finite = fabsf(value) < kInfinity;
    *to = char(Format::pack(is_finite ? scaled : kNaN, 0));
    return is_finite ? check_fit(scaled, Format::kLargest) : fault_of(FaultKind::kNone);
  }
};

}  // namespace keel::attention::paging::cuda
