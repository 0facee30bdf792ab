// Decoding's private operator. It fills tensors that python/torchkeel/attention/_decode.py
// allocates.
#include "keel/decode.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void decode(const Tensor& output, const Tensor& lse, const std::string& program,
            const std::vector<Tensor>& captures, const Tensor& query, const Tensor& key,
            const Tensor& value, const Tensor& lengths, const MaybeTensor& page_table, double scale,
            int64_t splits, bool causal) {
  const std::vector<TensorView> captured = views(captures);
  attention::decode({.query = view(query),
                     .key = view(key),
                     .value = view(value),
                     .lengths = view(lengths),
                     .page_table = view(page_table),
                     .scale = static_cast<float>(scale),
                     .modification = {program, captured},
                     .window = {.right = causal ? 0 : -1},
                     .splits = splits},
                    {view(output), view(lse)}, CallScope(query).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def(
      "_decode_attention_into(Tensor(a!) output, Tensor(b!) lse, str program, Tensor[] captures, "
      "Tensor query, Tensor key, Tensor value, Tensor lengths, Tensor? page_table, float scale, "
      "int splits, bool causal=False) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_decode_attention_into", KEEL_BOX(&decode));
}

}  // namespace keel::torch_binding
