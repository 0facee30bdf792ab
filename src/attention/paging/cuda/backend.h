// The append on any CUDA GPU, in one launch.
#pragma once

#include "attention/paging/layout.h"
#include "jit/compile.h"
#include "runtime/call_stream.h"
#include "runtime/device_info.h"

namespace keel::attention::paging::cuda {

struct Plan {
  int tile_tokens;
  unsigned blocks;
  bool counts_tiles;  // Whether a row may have several, and so needs KernelArguments::stored_tiles.
};

Plan plan_append(const Append& append);

jit::Source append_source(int unit_bytes, const runtime::DeviceInfo& device);

jit::Source quantizing_source(DTypes dtypes, const runtime::DeviceInfo& device);

void run(const Append& append, DTypes dtypes, const runtime::CallStream& stream);

}  // namespace keel::attention::paging::cuda
