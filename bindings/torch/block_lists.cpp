// The private operator behind python/torchkeel/attention/_block_lists.py.

#include <optional>

#include "convert.h"
#include "keel/attention_block_lists.h"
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

}  // namespace

KEEL_REGISTER(as_operator<read_block_lists>("_read_block_lists_into"))

}  // namespace keel::torch_binding
