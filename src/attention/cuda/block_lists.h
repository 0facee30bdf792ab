// The states of the blocks that lists name, on any GPU.
#pragma once

#include <variant>

#include "attention/block_list_arguments.h"
#include "jit/compile.h"
#include "keel/context.h"
#include "runtime/device_info.h"

namespace keel::attention::cuda {

jit::Source block_lists_source(std::monostate /*variant*/, const runtime::DeviceInfo& device);

// There is at least one row.
void read_block_lists(BlockListArguments lists, int device, const Context& context);

}  // namespace keel::attention::cuda
