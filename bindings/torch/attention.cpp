// Attention's private operators. They fill tensors that the public ones, in
// python/torchkeel/attention/_operators.py, allocate.
#include "keel/attention.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

attention::Inputs inputs_of(const attention::Modification& modification, const Tensor& query,
                            const Tensor& key, const Tensor& value, double scale,
                            const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                            const MaybeTensor& dropout_seed, double dropout_p) {
  attention::Inputs inputs{view(query),  view(key),   view(value), static_cast<float>(scale),
                           modification, std::nullopt};
  if (block_states) inputs.block_mask = {view(*block_states), query_block, key_block};
  if (dropout_seed) inputs.dropout = {dropout_p, view(*dropout_seed)};
  return inputs;
}

attention::Sequel sequel_of(bool expects_backward, bool deterministic) {
  if (!expects_backward) return attention::Sequel::kNone;
  return deterministic ? attention::Sequel::kDeterministicBackward : attention::Sequel::kBackward;
}

void forward(const std::string& program, const std::vector<Tensor>& captures, const Tensor& query,
             const Tensor& key, const Tensor& value, double scale, const MaybeTensor& block_states,
             int64_t query_block, int64_t key_block, const MaybeTensor& dropout_seed,
             double dropout_p, const std::vector<int64_t>& trainable, bool deterministic,
             bool expects_backward, const Tensor& output, const Tensor& lse,
             const Tensor& lse_residual, const MaybeTensor& max_scores) {
  const std::vector<TensorView> captured = views(captures);
  attention::Inputs inputs =
      inputs_of({program, captured, trainable}, query, key, value, scale, block_states, query_block,
                key_block, dropout_seed, dropout_p);
  inputs.sequel = sequel_of(expects_backward, deterministic);
  attention::forward(inputs, {view(output), view(lse), view(lse_residual), view(max_scores)},
                     CallScope(query).context());
}

// For a caller who wants only the output. The rows' statistics go to scratch space.
void forward_for_output(const std::string& program, const std::vector<Tensor>& captures,
                        const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                        const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                        const MaybeTensor& dropout_seed, double dropout_p, const Tensor& output) {
  const std::vector<TensorView> captured = views(captures);
  const TensorView result = view(output);
  const int64_t batch = result.sizes[0];
  const int64_t heads = result.sizes[1];
  const int64_t queries = result.sizes[2];
  const Tensor scratch =
      allocate_bytes(std::array<int64_t, 5>{2, batch, heads, queries, sizeof(float)}, result.device,
                     "scratch space");
  const auto statistic = [&](int64_t number) {
    return TensorView{
        .data = static_cast<float*>(scratch.data_ptr()) + number * batch * heads * queries,
        .dtype = DType::kFloat32,
        .device = result.device,
        .rank = 3,
        .sizes = {batch, heads, queries},
        .strides = {heads * queries, queries, 1}};
  };
  attention::forward(inputs_of({program, captured}, query, key, value, scale, block_states,
                               query_block, key_block, dropout_seed, dropout_p),
                     {result, statistic(0), statistic(1)}, CallScope(result.device).context());
}

void backward(const std::string& program, const std::vector<Tensor>& captures, const Tensor& query,
              const Tensor& key, const Tensor& value, double scale, const MaybeTensor& block_states,
              int64_t query_block, int64_t key_block, const MaybeTensor& dropout_seed,
              double dropout_p, const std::vector<int64_t>& trainable, bool deterministic,
              const Tensor& output, const Tensor& lse, const Tensor& lse_residual,
              const Tensor& grad_output, const MaybeTensor& grad_lse, const Tensor& grad_query,
              const Tensor& grad_key, const Tensor& grad_value,
              const std::vector<Tensor>& grad_captures) {
  const std::vector<TensorView> capture_gradients = views(grad_captures);
  const std::vector<TensorView> captured = views(captures);
  const attention::Gradients gradients{
      .output = view(grad_output),
      .lse = view(grad_lse),
      .query = view(grad_query),
      .key = view(grad_key),
      .value = view(grad_value),
      .captures = capture_gradients,
      .deterministic = deterministic,
  };
  attention::backward(inputs_of({program, captured, trainable}, query, key, value, scale,
                                block_states, query_block, key_block, dropout_seed, dropout_p),
                      {view(output), view(lse), view(lse_residual)}, gradients,
                      CallScope(query).context());
}

void classify_blocks(const std::string& program, const std::vector<Tensor>& captures,
                     int64_t queries, int64_t keys, int64_t query_block, int64_t key_block,
                     const Tensor& states) {
  const std::vector<TensorView> captured = views(captures);
  attention::classify_blocks({program, captured}, queries, keys,
                             {view(states), query_block, key_block}, CallScope(states).context());
}

std::tuple<std::string, std::string, bool> explain(
    const std::string& program, const std::vector<Tensor>& captures, const Tensor& query,
    const Tensor& key, const Tensor& value, double scale, const MaybeTensor& block_states,
    int64_t query_block, int64_t key_block, const MaybeTensor& dropout_seed, double dropout_p) {
  const std::vector<TensorView> captured = views(captures);
  attention::Explanation explanation =
      attention::explain(inputs_of({program, captured}, query, key, value, scale, block_states,
                                   query_block, key_block, dropout_seed, dropout_p));
  return {std::move(explanation.backend), std::move(explanation.program), explanation.decodes};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  const std::string inputs =
      "str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, float scale, "
      "Tensor? block_states, int query_block, int key_block, Tensor? dropout_seed, float dropout_p";
  library.def(("_flex_attention_into(" + inputs +
               ", int[] trainable, bool deterministic, bool expects_backward, Tensor(a!) output, "
               "Tensor(b!) lse, Tensor(c!) lse_residual, Tensor(d!)? max_scores) -> ()")
                  .c_str());
  library.def(("_flex_attention_output_into(" + inputs + ", Tensor(a!) output) -> ()").c_str());
  library.def(("_flex_attention_backward_into(" + inputs +
               ", int[] trainable, bool deterministic, Tensor output, Tensor lse, "
               "Tensor lse_residual, Tensor grad_output, Tensor? grad_lse, Tensor(a!) grad_query, "
               "Tensor(b!) grad_key, Tensor(c!) grad_value, Tensor(d!)[] grad_captures) -> ()")
                  .c_str());
  library.def(
      "_classify_blocks_into(str program, Tensor[] captures, int queries, int keys, "
      "int query_block, int key_block, Tensor(a!) states) -> ()");
  library.def(("_explain_attention(" + inputs + ") -> (str, str, bool)").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_flex_attention_into", KEEL_BOX(&forward));
  library.impl("_flex_attention_output_into", KEEL_BOX(&forward_for_output));
  library.impl("_flex_attention_backward_into", KEEL_BOX(&backward));
  library.impl("_classify_blocks_into", KEEL_BOX(&classify_blocks));
  library.impl("_explain_attention", KEEL_BOX(&explain));
}

}  // namespace keel::torch_binding
