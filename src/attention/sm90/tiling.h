// Hopper's tables of tilings, and the choice among them.
#pragma once

#include "attention/cuda/variant.h"
#include "attention/sm90/arguments.h"

namespace keel::attention::sm90 {

// The variant whose tiles suit the operands, the sequences and the mask.
Variant plan_variant(const Problem& problem, Pass pass);

ForwardTiling forward_tiling(const Variant& variant);
BackwardTiling backward_tiling(const Variant& variant);

}  // namespace keel::attention::sm90
