// Fits the shape of the tiles to the mask.
#pragma once

#include "attention/cuda/variant.h"

namespace keel::attention::sm90 {

// `variant_of`, with the tiles that leave the least work.
cuda::Variant fitted_variant(const Problem& problem, cuda::Pass pass);

}  // namespace keel::attention::sm90
