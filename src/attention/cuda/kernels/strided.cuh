// Tensors of any strides.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/warp.cuh"

namespace keel::attention::cuda {

using namespace device;

template <class T>
KEEL_DEVICE T* row_of(const StridedTensor& tensor, i64 batch, i64 head, i64 row) {
  return static_cast<T*>(tensor.data) + batch * tensor.strides[0] + head * tensor.strides[1] +
         row * tensor.strides[2];
}

// Copies between any two layouts, for tensors whose rows are not whole, aligned chunks.
template <class Element>
KEEL_DEVICE void copy_strided(const CopyArguments& arguments) {
  const i64 heads = arguments.sizes[1];
  const i64 rows = arguments.sizes[2];
  const i64 columns = arguments.sizes[3];
  for_each_in_warps<kSupportThreads>(arguments.sizes[0] * heads * rows, [&](i64 i) {
    const i64 slice = i / rows;
    const Element* from = row_of<Element>(arguments.from, slice / heads, slice % heads, i % rows);
    Element* to = row_of<Element>(arguments.to, slice / heads, slice % heads, i % rows);
#pragma unroll 1
    for (int column = lane_index(); column < columns; column += kWarpSize) {
      to[column * arguments.to.strides[3]] =
          column < arguments.from_columns ? from[column * arguments.from.strides[3]] : Element{};
    }
  });
}

}  // namespace keel::attention::cuda
