// The private operator behind PagedCache.append.
#include "keel/paged_cache.h"

#include <cstdint>
#include <optional>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

void append_to_cache(const Tensor& key, const Tensor& value, const MaybeTensor& cu_seq,
                     std::optional<int64_t> sequence, Tensor& key_pages, Tensor& value_pages,
                     Tensor& lengths, const Tensor& page_table, const Tensor& is_shared,
                     const MaybeTensor& key_scale, const MaybeTensor& value_scale) {
  attention::append(
      {.key = view(key), .value = view(value), .cu_seq = view(cu_seq), .sequence = sequence},
      {.key = view(key_pages),
       .value = view(value_pages),
       .lengths = view(lengths),
       .page_table = view(page_table),
       .is_shared = view(is_shared),
       .scales = {view(key_scale), view(value_scale)}},
      CallScope(key_pages).context());
}

}  // namespace

KEEL_REGISTER(as_operator<append_to_cache>("_append_to_cache"))

}  // namespace keel::torch_binding
