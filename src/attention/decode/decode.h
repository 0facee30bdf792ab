// Lends the decoding kernels to `forward`, whose tiles a few queries would leave nearly empty.
#pragma once

#include "attention/problem.h"

namespace keel::attention {

bool suits_decoding(const Problem& problem);

void forward_by_decoding(const Problem& problem, const Outputs& outputs, const Context& context);

}  // namespace keel::attention
