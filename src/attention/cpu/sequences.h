// Where each sequence of a call lies in its tensors, whether they are dense, packed or paged.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/cpu/tile.h"
#include "attention/problem.h"

namespace keel::attention::cpu {

// An element of an int32 or int64 tensor of one or two dimensions.
inline int64_t index_at(const TensorView& tensor, int64_t row, int64_t column = 0) {
  const int64_t offset = row * tensor.strides[0] + column * tensor.strides[1];
  return tensor.dtype == DType::kInt64 ? static_cast<const int64_t*>(tensor.data)[offset]
                                       : static_cast<const int32_t*>(tensor.data)[offset];
}

inline constexpr int64_t kEvictedPage = -1;

struct Sequence {
  int64_t batch = 0;        // In the tensors. Packed sequences all lie in batch 0.
  int64_t first_query = 0;  // Likewise a row of the tensors.
  int64_t queries = 0;
  int64_t first_key = 0;  // Zero with pages.
  int64_t keys = 0;
  int64_t key_slots = 0;  // The keys, and the unused rows after them.

  // That of the first query. In decoding it is negative if there are fewer keys than queries.
  int64_t first_position(const Problem& problem) const {
    return problem.keys.lengths && !problem.is_packed() ? keys - queries : 0;
  }

  // A tile's rows of a tensor like the query.
  TensorRows query_rows(const TensorView& tensor, const Tile& tile) const;

  // The element for a tile's first query in a tensor like the LSE.
  float* query_entries(const TensorView& tensor, const Tile& tile) const;
};

// A tile's `batch` is an index into these. Throws for a wrong boundary, length or page.
//
// The rows after the last packed sequence come last, as a sequence that has no keys in use. Both
// passes then give them zeros like any other.
std::vector<Sequence> sequences_of(const Problem& problem);

}  // namespace keel::attention::cpu
