#include "attention/paging/cuda/backend.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/fault_log.h"

namespace keel::attention::paging::cuda {

Plan plan_append(const Append& append) {
  const int tile = tile_tokens(append);
  const int64_t rows = append.rows;
  const bool advances = append.new_lengths.data == nullptr;
  const int64_t row_tiles = std::max<int64_t>(ceil_div(append.tokens, tile), advances ? 0 : 1);
  // As first_block() in the kernel numbers them.
  const int64_t blocks = append.is_packed() ? append.tokens / tile + rows : row_tiles * rows;
  require(blocks <= runtime::kMostBlocks,
          "PagedCache.append: the tokens must fit in 2^31 thread blocks, got {} sequences and {} "
          "tokens",
          rows, append.tokens);
  return {.tile_tokens = tile,
          .blocks = rows == 0 ? 0 : static_cast<unsigned>(blocks),
          .counts_tiles = advances && append.tokens > tile};
}

jit::Source append_source(int unit_bytes, const runtime::DeviceInfo& device) {
  const std::string unit =
      unit_bytes == kWidestUnit ? "uint4" : fmt::format("device::u{}", 8 * unit_bytes);
  return jit::kernel_source("keel_append", "attention/paging/cuda", "append", "kBlockThreads",
                            "KernelArguments", fmt::format("append_tokens<{}>", unit), device);
}

jit::Source quantizing_source(DTypes dtypes, const runtime::DeviceInfo& device) {
  const std::string kernel =
      fmt::format("append_tokens<Quantized<{}, {}>>", jit::device_type(dtypes.tokens),
                  jit::device_type(dtypes.cache));
  return jit::kernel_source("keel_append_quantized", "attention/paging/cuda", "quantize",
                            "kBlockThreads", "KernelArguments", kernel, device);
}

void run(const Append& append, DTypes dtypes, const runtime::CallStream& stream) {
  const Plan plan = plan_append(append);
  if (plan.blocks == 0) return;
  const int64_t counter_bytes = plan.counts_tiles ? append.rows * int64_t{sizeof(unsigned)} : 0;
  const KernelArguments arguments{
      .append = append,
      .tile_tokens = plan.tile_tokens,
      .stored_tiles = stream.allocate<unsigned>(counter_bytes),
      .faults = runtime::fault_log(stream.device, device::Operator::kCacheAppend)};
  runtime::fill_bytes(arguments.stored_tiles, 0, counter_bytes, stream);
  const runtime::LaunchShape shape{plan.blocks, kBlockThreads};
  if (dtypes.tokens == dtypes.cache) {
    jit::launch<append_source>(append.unit_bytes, shape, stream, &arguments);
  } else {
    jit::launch<quantizing_source>(dtypes, shape, stream, &arguments);
  }
}

}  // namespace keel::attention::paging::cuda
