// Text goes back to Python in a tensor, since torch 2.10 leaks the strings that an operator
// returns.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "convert.h"

namespace keel::torch_binding {

inline Tensor tensor_of(std::string_view text) {
  const auto tensor = allocate_bytes(std::array<int64_t, 1>{std::ssize(text)}, {}, "text");
  std::ranges::copy(text, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

}  // namespace keel::torch_binding
