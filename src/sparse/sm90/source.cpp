#include "sparse/sm90/source.h"

#include <fmt/format.h>

#include <string_view>

#include "jit/spelling.h"

namespace keel::sparse::sm90 {
namespace {

using jit::device_type;

jit::Source unit(std::string_view job, std::string_view header, std::string_view bounds,
                 std::string_view arguments, std::string_view function) {
  return jit::hopper_source("sparse", job, header, bounds, arguments, function);
}

}  // namespace

jit::Source linear_source(const LinearVariant& variant) {
  const Tiling& tiling = variant.tiling;
  return unit("linear", "linear", fmt::format("{}, 1", tiling.threads()), "LinearArguments",
              fmt::format("Linear<{}, {}, {}, Tiling{{{}, {}, {}, {}, {}}}, {}, {}>::run",
                          device_type(variant.weight), device_type(variant.input),
                          device_type(variant.output), tiling.groups, tiling.tokens, tiling.stages,
                          tiling.multicast, tiling.splits, variant.accurate, variant.tma_store));
}

jit::Source quantize_source(DType input, DType quantized, bool aligned) {
  return unit("quantize", "quantize", "1024", "QuantizeArguments",
              fmt::format("Quantize<{}, {}, {}>::run", device_type(input), device_type(quantized),
                          aligned));
}

jit::Source compress_source() {
  return unit("compress", "packing", "kPackingThreads", "PackingArguments", "compress");
}

jit::Source decompress_source() {
  return unit("decompress", "packing", "kPackingThreads", "PackingArguments", "decompress");
}

jit::Source copy_source() {
  return unit("copy", "packing", "kPackingThreads", "CopyArguments", "copy_rows");
}

}  // namespace keel::sparse::sm90
