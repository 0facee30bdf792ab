#include "sparse/sm80/source.h"

#include <fmt/format.h>

#include "jit/spelling.h"

namespace keel::sparse::sm80 {

using jit::device_type;

jit::Source linear_source(const LinearVariant& variant, const runtime::DeviceInfo& device) {
  constexpr std::array kMethods{"kFloat8", "kFloat8Accurate", "kWidened", "kWidenedAhead"};
  const auto& [method, tiling] = variant.design;
  return jit::kernel_source(
      "keel_sparse_linear", "sparse/sm80", "linear", fmt::format("{}, 1", tiling.threads()),
      "LinearArguments",
      fmt::format("Linear<{}, {}, Method::{}, Tiling{{{}, {}, {}, {}, {}, {}}}>::run",
                  device_type(variant.weight), device_type(variant.input),
                  kMethods.at(static_cast<size_t>(method)), tiling.warp_features,
                  tiling.warp_tokens, tiling.feature_warps, tiling.token_warps, tiling.splits,
                  tiling.stages),
      device);
}

jit::Source widening_source(DType input, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_sparse_widen", "sparse/sm80", "widen", "kWideningThreads",
                            "WideningArguments", fmt::format("widen<{}>", device_type(input)),
                            device);
}

}  // namespace keel::sparse::sm80
