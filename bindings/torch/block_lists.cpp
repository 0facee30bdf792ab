// The private operator behind python/torchkeel/attention/_block_lists.py.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "boxed.h"
#include "convert.h"
#include "keel/attention_block_lists.h"

namespace keel::torch_binding {
namespace {

void read_block_lists(const Tensor& counts, const Tensor& columns, const MaybeTensor& full_counts,
                      const MaybeTensor& full_columns, const Tensor& states) {
  std::optional<attention::BlockList> full;
  if (full_counts && full_columns) full = {view(*full_counts), view(*full_columns)};
  attention::read_block_lists({view(counts), view(columns)}, full, view(states),
                              CallScope(states).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def(
      "_read_block_lists_into(Tensor counts, Tensor columns, Tensor? full_counts, "
      "Tensor? full_columns, Tensor(a!) states) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_read_block_lists_into", KEEL_BOX(&read_block_lists));
}

}  // namespace keel::torch_binding
