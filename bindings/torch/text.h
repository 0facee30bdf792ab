// Text goes back to Python in a tensor, since torch 2.10 leaks the strings that an operator
// returns.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "convert.h"

namespace keel::torch_binding {

inline std::string json_of(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    json += is_plain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\u{:04x}", letter);
  }
  return json + '"';
}

// Each item is JSON already.
inline std::string json_array(const std::vector<std::string>& items) {
  return fmt::format("[{}]", fmt::join(items, ","));
}

inline Tensor tensor_of(std::string_view text) {
  const auto tensor = allocate_bytes(std::array<int64_t, 1>{std::ssize(text)}, {}, "text");
  std::ranges::copy(text, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

}  // namespace keel::torch_binding
