// A trainable layer's master weights on a GPU. The CPU packs them with the public functions.
#pragma once

#include "keel/sparse.h"

namespace keel::sparse {

// `apply_pattern`, `quantize_rows` and `compress` in one pass over the weight. It reads
// `packed.meta`, and writes the values for those positions and their `scale`.
void quantize_kept(const TensorView& weight, const PackedWeight& packed, const TensorView& scale,
                   const Context& context);

}  // namespace keel::sparse
