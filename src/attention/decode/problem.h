// A validated call with few queries, as the back ends receive it.
#pragma once

#include <optional>

#include "attention/problem.h"
#include "keel/decode.h"

namespace keel::attention {

inline constexpr int64_t kMostSplits = 1024;

// With more queries or fewer keys, the tiles of the forward pass do as well as decoding.
inline constexpr int64_t kMostDecodedQueries = 8;
inline constexpr int64_t kFewestDecodedKeys = 128;

// Apart from the number of queries.
inline bool suits_decoding_kernels(const Problem& problem) {
  return problem.shape.keys >= kFewestDecodedKeys && !problem.dropout && !problem.writes_max_scores;
}

// `shape.keys` is the cache's capacity. Without `keys.lengths` every sequence fills the cache, and
// the queries' positions start at zero.
struct DecodeProblem : Problem {
  int64_t splits = 0;
};

// Also compiles the modification.
DecodeProblem validate(const DecodeInputs& inputs, const DecodeOutputs& outputs);

}  // namespace keel::attention
