// Records go back to Python as JSON, which `_native.load_json` reads.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "text.h"

namespace keel::torch_binding {

using Json = nlohmann::json;

inline Json unless_empty(std::string_view text) { return text.empty() ? Json() : Json(text); }

template <typename Value>
Json unless_empty(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

// A file's name, or what a driver says, need not be UTF-8.
inline Tensor json_tensor(const Json& json) {
  return tensor_of(json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace keel::torch_binding
