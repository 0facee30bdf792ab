// The private operator behind PagedCache.append.
#include "keel/paged_cache.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void append_to_cache(const Tensor& key, const Tensor& value, const MaybeTensor& cu_seq,
                     std::optional<int64_t> sequence, const Tensor& key_pages,
                     const Tensor& value_pages, const Tensor& lengths, const Tensor& page_table,
                     const Tensor& is_shared) {
  attention::append(
      {.key = view(key), .value = view(value), .cu_seq = view(cu_seq), .sequence = sequence},
      {.key = view(key_pages),
       .value = view(value_pages),
       .lengths = view(lengths),
       .page_table = view(page_table),
       .is_shared = view(is_shared)},
      CallScope(key_pages).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def(
      "_append_to_cache(Tensor key, Tensor value, Tensor? cu_seq, int? sequence, "
      "Tensor(a!) key_pages, Tensor(b!) value_pages, Tensor(c!) lengths, Tensor page_table, "
      "Tensor is_shared) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_append_to_cache", KEEL_BOX(&append_to_cache));
}

}  // namespace keel::torch_binding
