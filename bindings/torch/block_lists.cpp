// The private operators behind _block_lists.py and _sdpa_masks.py in python/torchkeel/attention.

#include <cstdint>
#include <optional>

#include "convert.h"
#include "keel/attention_block_lists.h"
#include "keel/attention_dense_mask.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

void read_block_lists(const Tensor& counts, const Tensor& columns, const MaybeTensor& full_counts,
                      const MaybeTensor& full_columns, Tensor& states) {
  std::optional<attention::BlockList> full;
  if (full_counts && full_columns) full = {view(*full_counts), view(*full_columns)};
  attention::read_block_lists({view(counts), view(columns)}, full, view(states),
                              CallScope(states).context());
}

void read_dense_mask(const Tensor& mask, int64_t block, Tensor& states) {
  attention::read_dense_mask(view(mask), {view(states), block, block}, CallScope(states).context());
}

}  // namespace

KEEL_REGISTER(as_operator<read_block_lists>("_read_block_lists_into"),
              as_operator<read_dense_mask>("_read_dense_mask_into"))

}  // namespace keel::torch_binding
