#include "attention/cuda/dense_mask.h"

#include <algorithm>

#include "attention/cuda/arguments.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"

namespace keel::attention::cuda {

jit::Source dense_mask_source(int element_bytes, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_dense_mask", "attention/cuda", "dense_mask",
                            "kSupportThreads", "DenseMaskArguments",
                            fmt::format("read_dense_mask<u{}>", 8 * element_bytes), device);
}

void read_dense_mask(const DenseMaskArguments& mask, int element_bytes, int device,
                     const Context& context) {
  const auto blocks = std::min<int64_t>(mask.blocks(), runtime::kMostBlocks);
  jit::launch<dense_mask_source>(element_bytes, {static_cast<unsigned>(blocks), kSupportThreads},
                                 runtime::CallStream(device, context), &mask);
}

}  // namespace keel::attention::cuda
