// Registers functions as torch's operators. A schema follows from its function's parameters, and a
// tensor that the function writes is a reference without const.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "convert.h"

namespace keel::torch_binding {

template <typename T, template <typename...> class Template>
constexpr bool kIsInstance = false;
template <template <typename...> class Template, typename... Arguments>
constexpr bool kIsInstance<Template<Arguments...>, Template> = true;

// `alias` marks a tensor that is written.
template <typename T>
std::string schema_type(std::string_view alias = "") {
  if constexpr (std::is_same_v<T, Tensor>) {
    return fmt::format("Tensor{}", alias);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return "str";
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return "int";
  } else if constexpr (std::is_same_v<T, double>) {
    return "float";
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_same_v<T, torch::headeronly::ScalarType>) {
    return "ScalarType";
  } else if constexpr (std::is_void_v<T>) {
    return "()";
  } else if constexpr (kIsInstance<T, std::optional>) {
    return schema_type<typename T::value_type>(alias) + "?";
  } else if constexpr (kIsInstance<T, std::vector>) {
    return schema_type<typename T::value_type>(alias) + "[]";
  } else {
    return []<typename... Parts>(std::tuple<Parts...>*) {
      return fmt::format("({})", fmt::join({schema_type<Parts>()...}, ", "));
    }(static_cast<T*>(nullptr));
  }
}

template <typename Parameter>
std::string schema_argument(size_t position) {
  constexpr bool kIsWritten =
      std::is_reference_v<Parameter> && !std::is_const_v<std::remove_reference_t<Parameter>>;
  const std::string alias = kIsWritten ? fmt::format("(a{}!)", position) : "";
  return fmt::format("{} argument{}", schema_type<std::remove_cvref_t<Parameter>>(alias), position);
}

template <typename Result, typename... Parameters>
std::string schema_of(std::string_view name, Result (*)(Parameters...)) {
  std::vector<std::string> arguments;
  (arguments.push_back(schema_argument<Parameters>(arguments.size())), ...);
  return fmt::format("{}({}) -> {}", name, fmt::join(arguments, ", "), schema_type<Result>());
}

// Recent versions of torch turn every exception into a RuntimeError, so the type travels in the
// message. _native.py knows it by its first words.
template <auto function>
void call_boxed(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    TORCH_BOX(function)(stack, arguments, results);
  } catch (const BadIndex& error) {
    throw std::runtime_error(std::string("torchkeel: wrong index: ") + error.what());
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(std::string("torchkeel: wrong argument: ") + error.what());
  }
}

struct Operator {
  const char* name;
  std::string schema;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

template <auto function>
Operator as_operator(const char* name) {
  return {name, schema_of(name, function), call_boxed<function>};
}

}  // namespace keel::torch_binding

// Takes a file's `as_operator`s.
#define KEEL_REGISTER(...)                                                             \
  STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {                                  \
    for (const Operator& entry : {__VA_ARGS__}) library.def(entry.schema.c_str());     \
  }                                                                                    \
  STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {           \
    for (const Operator& entry : {__VA_ARGS__}) library.impl(entry.name, entry.boxed); \
  }
