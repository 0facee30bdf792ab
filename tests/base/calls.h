// For tests that call the library with host memory.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "keel/tensor.h"

namespace keel {

inline TensorView contiguous_view(void* data, DType dtype, const std::vector<int64_t>& sizes) {
  TensorView view{
      .data = data, .dtype = dtype, .device = {}, .rank = static_cast<int>(sizes.size())};
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.sizes.at(dim) = sizes[dim];
    view.strides.at(dim) = stride;
    stride *= sizes[dim];
  }
  return view;
}

template <class Error = std::invalid_argument>
std::string error_of(const auto& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace keel
