// For tests that call the library with host memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/view.h"
#include "keel/tensor.h"

namespace keel {

inline TensorView contiguous_view(void* data, DType dtype, const std::vector<int64_t>& sizes) {
  TensorView view{
      .data = data, .dtype = dtype, .device = {}, .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, view.sizes.begin());
  set_contiguous_strides(view);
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
