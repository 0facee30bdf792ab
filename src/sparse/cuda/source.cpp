#include "sparse/cuda/source.h"

#include <fmt/format.h>

#include <string_view>

#include "jit/spelling.h"

namespace keel::sparse::cuda {

jit::Source quantize_source(const QuantizeVariant& variant, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_sparse_quantize", "sparse/cuda", "quantize", "1024", "QuantizeArguments",
      fmt::format("Quantize<{}, {}, {}, RowForm({})>::run", jit::device_type(variant.input),
                  jit::device_type(variant.quantized), variant.aligned,
                  static_cast<int>(variant.form)),
      device);
}

jit::Source packing_source(Packing job, const runtime::DeviceInfo& device) {
  const auto source = [&](std::string_view function, std::string_view arguments) {
    return jit::kernel_source(fmt::format("keel_sparse_{}", function), "sparse/cuda", "packing",
                              "kPackingThreads", arguments, function, device);
  };
  if (job == Packing::kCopy) return source("copy_rows", "CopyArguments");
  if (job == Packing::kCheckWidth) return source("check_width", "WidthArguments");
  return source(job == Packing::kCompress ? "compress" : "decompress", "PackingArguments");
}

jit::Source pattern_source(int element_bytes, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_sparse_apply_pattern", "sparse/cuda", "packing",
                            "kPackingThreads", "PatternArguments",
                            fmt::format("apply_pattern<u{}>", 8 * element_bytes), device);
}

jit::Source route_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_sparse_route", "sparse/cuda", "experts", "kRouteThreads",
                            "RouteArguments", "route", device);
}

jit::Source mix_source(std::pair<DType, DType> dtypes, const runtime::DeviceInfo& device) {
  return jit::kernel_source(
      "keel_sparse_mix", "sparse/cuda", "experts", "kMixThreads", "MixArguments",
      fmt::format("mix<{}, {}>", jit::device_type(dtypes.first), jit::device_type(dtypes.second)),
      device);
}

jit::Source groups_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_sparse_list_tiles", "sparse/cuda", "groups", "kPackingThreads",
                            "GroupArguments", "list_tiles", device);
}

}  // namespace keel::sparse::cuda
