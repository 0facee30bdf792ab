// What the runtime layer and topology share of NVIDIA's driver. It needs no cuda.h.
#pragma once

#include <fmt/format.h>

#include <string>

namespace keel {

inline constexpr const char* kCudaDriverLibrary = "libcuda.so.1";

// `api` binds cuGetErrorName and cuGetErrorString. They return zero if they know the result.
std::string describe_cuda_result(const auto& api, auto result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (api.error_name(result, &name) != 0 || api.error_string(result, &meaning) != 0) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", meaning, name);
}

}  // namespace keel
