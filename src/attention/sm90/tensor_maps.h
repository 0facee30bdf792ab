// How TMA sees attention's tensors. An empty tensor gets a blank map, which no kernel then uses.
#pragma once

#include "attention/sm90/arguments.h"
#include "keel/tensor.h"

namespace keel::attention::sm90 {

// [pages, heads, rows, columns] as the tensor of a ragged map: see device::kRaggedRows. Row i of
// page p lies at the offset p x page_step + i x slot_step.
struct RaggedView {
  TensorView tensor;
  int64_t page_step;
  int64_t slot_step;
};
RaggedView ragged_view(const TensorView& tensor);

// For boxes that take `tiles` of the rows of `heads` heads. A packed tensor has a batch of one.
device::TensorMap tile_map(const TensorView& tensor, bool is_packed, Tiles tiles, int heads = 1);

// Whether the pool has pages, and offsets that fit in a coordinate.
bool has_page_map(const TensorView& pool);

// For boxes of `rows` rows. With none, it gets no map.
MappedPool map_pool(const TensorView& pool, int rows);

}  // namespace keel::attention::sm90
