// Pieces of CUDA source that every family writes.
#pragma once

#include <fmt/format.h>

#include <array>
#include <string>
#include <string_view>

#include "jit/compile.h"
#include "keel/tensor.h"
#include "runtime/device_info.h"

namespace keel::jit {

// The type that stores a dtype in device/types.cuh.
constexpr std::string_view device_type(DType dtype) {
  constexpr std::array kNames{"u8",    "u8",     "signed char", "short",
                              "int",   "i64",    "Float16",     "BFloat16",
                              "float", "double", "Float8E4M3",  "Float8E5M2"};
  return kNames.at(static_cast<size_t>(dtype));
}

// A kernel that runs `statement` on its one parameter, `arguments`.
inline std::string entry_point(std::string_view name, std::string_view launch_bounds,
                               std::string_view arguments_type, std::string_view statement) {
  return fmt::format(
      "\nextern \"C\" __global__ void __launch_bounds__({})\n"
      "{}(const __grid_constant__ {} arguments) {{\n  {};\n}}\n",
      launch_bounds, name, arguments_type, statement);
}

// `definitions` after <backend>/kernels/<header>.cuh, in the namespace of `backend`, which is a
// folder such as "sparse/sm80".
inline Source unit(std::string_view name, std::string_view backend, std::string_view header,
                   std::string_view definitions, const runtime::DeviceInfo& device) {
  std::string scope(backend);
  for (size_t slash = 0; (slash = scope.find('/')) != std::string::npos;) {
    scope.replace(slash, 1, "::");
  }
  return {.name = std::string(name),
          .text = fmt::format("#define KEEL_LEVEL {}\n#include \"{}/kernels/{}.cuh\"\n\n"
                              "namespace keel::{} {{\n{}\n}}\n",
                              device.level(), backend, header, scope, definitions),
          .architecture = device.architecture()};
}

// A unit of one kernel, which passes its arguments to `function`.
inline Source kernel_source(std::string_view name, std::string_view backend,
                            std::string_view header, std::string_view launch_bounds,
                            std::string_view arguments_type, std::string_view function,
                            const runtime::DeviceInfo& device) {
  const std::string call = fmt::format("{}(arguments)", function);
  return unit(name, backend, header, entry_point(name, launch_bounds, arguments_type, call),
              device);
}

}  // namespace keel::jit
