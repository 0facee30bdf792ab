// Shows people which tiles of the score matrix a call of attention computes.
#pragma once

#include <cstdint>
#include <optional>

#include "keel/attention.h"

namespace keel::attention {

struct Survey {
  Modification modification;
  std::optional<BlockMask> block_mask;  // Contiguous.
  int64_t queries = 0;
  int64_t keys = 0;
  // Whether to look at the pairs of the tiles that range analysis leaves open. Otherwise those are
  // partial, as they are to the kernels.
  bool exact = false;
};

// Writes the state of each tile under the mask, the block mask and the score's -inf together. Only
// the pairs that exist count. Every tensor must be on the CPU, and `tiles.states` contiguous.
void survey_tiles(const Survey& survey, const BlockMask& tiles, const Context& context);

}  // namespace keel::attention
