#include "sparse/sm90/source.h"

#include <fmt/format.h>

#include "jit/spelling.h"

namespace keel::sparse::sm90 {

jit::Source linear_source(const LinearVariant& variant, const runtime::DeviceInfo& device) {
  using jit::device_type;
  const Tiling& tiling = variant.tiling;
  return jit::kernel_source(
      "keel_sparse_linear", "sparse/sm90", "linear", fmt::format("{}, 1", tiling.threads()),
      "LinearArguments",
      fmt::format("Linear<{}, {}, {}, Tiling{{{}, {}, {}, {}, {}, {}}}, {}, {}>::run",
                  device_type(variant.weight), device_type(variant.input),
                  device_type(variant.output), tiling.groups, tiling.slabs, tiling.tokens,
                  tiling.stages, tiling.boxes, tiling.splits, variant.accurate, variant.tma_store),
      device);
}

}  // namespace keel::sparse::sm90
