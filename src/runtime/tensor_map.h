// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cstdint>
#include <span>

#include "device/tensor_map.h"
#include "keel/tensor.h"

namespace keel::runtime {

// Whether TMA can address `tensor`: a unit last stride, and a base and other strides that are
// positive multiples of 16 bytes. Strides of dimensions of size 1 do not count. Needs no driver.
bool tma_can_address(const TensorView& tensor);

// Moves boxes of `box` elements (in the tensor's order of dimensions; the last spans 64 or 128
// bytes) under the swizzle of that span. Reads past an edge give zeros and writes there are
// dropped. Kernels give coordinates last dimension first. A box takes every `row_step`-th index of
// the last dimension but one.
device::TensorMap make_tensor_map(const TensorView& tensor, std::span<const uint32_t> box,
                                  uint32_t row_step = 1);

}  // namespace keel::runtime
