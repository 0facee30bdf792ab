// Reading and making tensor views.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/arithmetic.h"
#include "keel/tensor.h"

namespace keel {

inline std::span<const int64_t> sizes_of(const TensorView& tensor) {
  return std::span(tensor.sizes).first(static_cast<size_t>(tensor.rank));
}

inline std::span<const int64_t> strides_of(const TensorView& tensor) {
  return std::span(tensor.strides).first(static_cast<size_t>(tensor.rank));
}

inline void* data_of(const std::optional<TensorView>& tensor) {
  return tensor ? tensor->data : nullptr;
}

// Gives `tensor` the strides of a contiguous one, and returns how many elements that has.
inline int64_t set_contiguous_strides(TensorView& tensor) {
  int64_t elements = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    tensor.strides[dim] = elements;
    elements = checked_product({elements, tensor.sizes[dim]});
  }
  return elements;
}

}  // namespace keel
