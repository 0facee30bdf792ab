#include "attention/cuda/block_lists.h"

#include <algorithm>

#include "attention/cuda/arguments.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/call_stream.h"

namespace keel::attention::cuda {

jit::Source block_lists_source(std::monostate /*variant*/, const runtime::DeviceInfo& device) {
  return jit::kernel_source("keel_attention_block_lists", "attention/cuda", "block_lists",
                            "kSupportThreads", "BlockListArguments", "read_lists", device);
}

void read_block_lists(BlockListArguments lists, int device, const Context& context) {
  lists.faults = runtime::fault_log(device, device::Operator::kBlockMask);
  constexpr long long kMostBlocks = 1 << 16;  // They loop over any further rows.
  const runtime::LaunchShape shape{
      .blocks = static_cast<unsigned>(std::min(lists.rows, kMostBlocks)),
      .threads = kSupportThreads};
  jit::launch<block_lists_source>(std::monostate{}, shape, runtime::CallStream(device, context),
                                  &lists);
}

}  // namespace keel::attention::cuda
