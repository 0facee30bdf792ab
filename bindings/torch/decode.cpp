// Decoding's private operator, under the public one in python/torchkeel/attention/_decode.py.
#include "keel/decode.h"

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

// The output and the LSE, which goes to scratch space unless it is wanted.
std::tuple<Tensor, MaybeTensor> decode(bool wants_lse, const std::string& program,
                                       const std::vector<Tensor>& captures, const Tensor& query,
                                       const Tensor& key, const Tensor& value,
                                       const Tensor& lengths, const MaybeTensor& page_table,
                                       double scale, int64_t splits, bool causal, bool tokens_first,
                                       const MaybeTensor& key_scale,
                                       const MaybeTensor& value_scale) {
  const auto rows = [&](const Tensor& tensor) {
    return tokens_first ? heads_first(view(tensor)) : view(tensor);
  };
  const std::vector<TensorView> captured = views(captures);
  const TensorView queries = rows(query);
  const TensorView values = rows(value);
  const Device device = queries.device;
  const auto row_sizes = std::span(queries.sizes).first(3);
  std::array sizes{row_sizes[0], row_sizes[1], row_sizes[2], values.sizes[3]};
  if (tokens_first) std::swap(sizes[1], sizes[2]);

  const Tensor output = allocate(contiguous_layout(queries.dtype, device, sizes), "output");
  MaybeTensor lse;
  if (wants_lse) lse = allocate(contiguous_layout(DType::kFloat32, device, row_sizes), "LSE");
  CallScope scope(device);
  attention::decode({.query = queries,
                     .key = rows(key),
                     .value = values,
                     .lengths = view(lengths),
                     .page_table = view(page_table),
                     .scale = static_cast<float>(scale),
                     .modification = {program, captured},
                     .window = {.right = causal ? 0 : -1},
                     .splits = splits,
                     .scales = {view(key_scale), view(value_scale)}},
                    {rows(output), lse ? view(*lse) : scope.scratch(DType::kFloat32, row_sizes)},
                    scope.context());
  return {output, lse};
}

}  // namespace

KEEL_REGISTER(as_operator<decode>("_decode_attention"))

}  // namespace keel::torch_binding
