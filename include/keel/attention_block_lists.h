// Reads PyTorch's form of a block mask: for each row of blocks, lists of the columns that it keeps.
#pragma once

#include <optional>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::attention {

// Both tensors are contiguous, and each is int32 or int64.
struct BlockList {
  TensorView counts;   // [..., rows]
  TensorView columns;  // [..., rows, any size]. Only the first `counts` of a row are listed.
};

// Writes each block's BlockState to `states`, a contiguous uint8 tensor of [..., rows, columns].
// The lists may be in any order. A block in both is full, and one that does not exist holds no
// pairs.
void read_block_lists(const BlockList& partial, const std::optional<BlockList>& full,
                      const TensorView& states, const Context& context);

}  // namespace keel::attention
