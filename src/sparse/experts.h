// A mixture of experts on a GPU: the work around its two grouped products. The CPU does the same
// with torch's operators. Arguments are validated here.
#pragma once

#include <optional>

#include "keel/sparse.h"

namespace keel::sparse {

// A row is one token's visit to one expert. Rows are sorted by expert, and then by token. All three
// are contiguous int32.
struct Routes {
  TensorView offsets;  // [experts]: where each one's rows end.
  TensorView sources;  // [rows]: each one's token.
  TensorView places;   // [rows]: the row of each element of `choices`.
};

// `choices` is contiguous int64 [tokens, top_k]. A choice that is no expert is a fault, and gets a
// row of expert 0.
void route(const TensorView& choices, const Routes& routes, const Context& context);

struct Projection {
  PackedWeight weight;  // One expert's rows after another.
  TensorView weight_scale;
  bool fast_accum = false;
};

struct Experts {
  TensorView input;    // float32, bfloat16 or float16 [tokens, hidden]
  TensorView choices;  // As for `route`.
  TensorView weights;  // Of the same shape, contiguous, and of one of the input's three dtypes.
  int64_t count = 0;
  int64_t inner = 0;  // The features between the two projections.
  Projection gate_up;
  Projection down;
};

// Each token's weighted sum of down(silu(gate) * up), in the input's dtype and shape. A token that
// chose no expert gets NaN.
void run_experts(const Experts& experts, const TensorView& output, const Context& context);

}  // namespace keel::sparse
