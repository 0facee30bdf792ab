// From a mask that has an element for each pair to the states of its blocks.
#pragma once

#include "keel/attention.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::attention {

// `mask` is [batch, heads, queries, keys]. A bool is true where a pair is kept. A float is a bias,
// which drops a pair with -inf; it belongs in the score modification, so its blocks are empty or
// full. It writes `blocks.states`, which is contiguous and has the mask's batch and heads.
void read_dense_mask(const TensorView& mask, const BlockMask& blocks, const Context& context);

}  // namespace keel::attention
