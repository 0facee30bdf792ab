// Taller and shorter tiles for the forward pass, and the choice among them by a call's lengths.
#pragma once

#include <vector>

#include "attention/cuda/variant.h"
#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

// The usual variant and then its alternatives, which are the same for all lengths.
std::vector<Variant> forward_variants(const Problem& problem);

// The one among them with the least estimated time.
Variant fastest_forward(const Problem& problem, int multiprocessors);

ForwardTiling alternative_tiling(int alternative);

}  // namespace keel::attention::sm90
