// The versions of what is compiled into the library, as their own headers give them.
#include <fmt/format.h>
#include <hwy/highway.h>
#include <jconfig.h>
#include <torch/headeronly/version.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "operators.h"
#include "text.h"

#if KEEL_WITH_CUDA
#include <cuda.h>
#endif

namespace keel::torch_binding {
namespace {

std::string dotted(int major, int minor, int patch) {
  return fmt::format("{}.{}.{}", major, minor, patch);
}

// For a version that is one number, in which each part has `base` values.
std::string dotted(int number, int base) {
  return dotted(number / base / base, number / base % base, number % base);
}

Tensor built_in_versions() {
  std::string text = fmt::format(
      "fmt {}, Highway {}, libjpeg-turbo {}, nlohmann/json {}, the headers of torch {}",
      dotted(FMT_VERSION, 100), dotted(HWY_MAJOR, HWY_MINOR, HWY_PATCH),
      dotted(LIBJPEG_TURBO_VERSION_NUMBER, 1000),
      dotted(NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR, NLOHMANN_JSON_VERSION_PATCH),
      dotted(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH));
#if KEEL_WITH_CUDA
  text += fmt::format(" and of CUDA {}.{}", CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
#endif
  return tensor_of(text);
}

}  // namespace

KEEL_REGISTER(as_operator<built_in_versions>("_built_in_versions"))

}  // namespace keel::torch_binding
