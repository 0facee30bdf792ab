// The private operators behind python/torchkeel/attention/_append.py.
#include "keel/paged_cache.h"

#include <cstdint>
#include <optional>

#include "base/view.h"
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

// Tokens come before heads. It returns the advanced lengths, and leaves the caller's as they are.
Tensor store_tokens(const Tensor& key, const Tensor& value, const MaybeTensor& cu_seq,
                    Tensor& key_pages, Tensor& value_pages, const Tensor& lengths,
                    const MaybeTensor& page_table, const MaybeTensor& key_scale,
                    const MaybeTensor& value_scale) {
  const auto tokens = [&](const Tensor& tensor) {
    return cu_seq ? view(tensor) : heads_first(view(tensor));
  };
  const TensorView before = view(lengths);
  Tensor after =
      allocate(contiguous_layout(DType::kInt32, before.device, sizes_of(before)), "lengths");
  attention::append(
      {.key = tokens(key), .value = tokens(value), .cu_seq = view(cu_seq), .sequence = {}},
      {.key = heads_first(view(key_pages)),
       .value = heads_first(view(value_pages)),
       .lengths = before,
       .page_table = view(page_table),
       .is_shared = {},
       .scales = {view(key_scale), view(value_scale)},
       .new_lengths = view(after)},
      CallScope(key_pages).context());
  return after;
}

}  // namespace

KEEL_REGISTER(as_operator<append_to_cache>("_append_to_cache"),
              as_operator<store_tokens>("_store_tokens"))

}  // namespace keel::torch_binding
