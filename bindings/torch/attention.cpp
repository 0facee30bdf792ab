// Attention's private operators. They fill tensors that the public ones, in
// python/torchkeel/attention/_operators.py, allocate. Each takes its own arguments first, and then
// the inputs that all of them share.
#include "keel/attention.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

using attention::Inputs;

// varlen_attn's tensors are rearranged here, since each view in Python would add host time to both
// passes.

TensorView in_batch_of_one(TensorView tensor) {
  const int kept = std::min(tensor.rank, kMaxRank - 1);
  std::shift_right(tensor.sizes.begin(), tensor.sizes.begin() + kept + 1, 1);
  std::shift_right(tensor.strides.begin(), tensor.strides.begin() + kept + 1, 1);
  tensor.rank = kept + 1;
  tensor.sizes[0] = 1;
  tensor.strides[0] = tensor.sizes[1] * tensor.strides[1];
  return tensor;
}

TensorView heads_first(TensorView tensor) {
  std::swap(tensor.sizes[1], tensor.sizes[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

// A tensor like the query or the output. Packed ones arrive as [tokens, heads, dimension].
TensorView rows(const Inputs& inputs, const Tensor& tensor) {
  return inputs.packing ? heads_first(in_batch_of_one(view(tensor))) : view(tensor);
}

// A tensor like the LSE. Packed ones arrive as [heads, tokens].
TensorView statistic(const Inputs& inputs, const Tensor& tensor) {
  return inputs.packing ? in_batch_of_one(view(tensor)) : view(tensor);
}

std::optional<TensorView> statistic(const Inputs& inputs, const MaybeTensor& tensor) {
  return tensor ? std::optional(statistic(inputs, *tensor)) : std::nullopt;
}

constexpr std::string_view kInputsSchema =
    "str program, Tensor[] captures, Tensor query, Tensor key, Tensor value, float scale, "
    "Tensor? block_states, int query_block, int key_block, Tensor? dropout_seed, float dropout_p, "
    "Tensor? query_starts=None, Tensor? key_starts=None, Tensor? key_lengths=None, "
    "Tensor? page_table=None, int window_left=-1, int window_right=-1";

// `call` takes the arguments of `kernel` after its first, and then those of kInputsSchema.
template <auto kernel>
struct WithInputs;

template <typename Result, typename... Own, Result (*kernel)(Inputs&, Own...)>
struct WithInputs<kernel> {
  static Result call(Own... own, const std::string& program, const std::vector<Tensor>& captures,
                     const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                     const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                     const MaybeTensor& dropout_seed, double dropout_p,
                     const MaybeTensor& query_starts, const MaybeTensor& key_starts,
                     const MaybeTensor& key_lengths, const MaybeTensor& page_table,
                     int64_t window_left, int64_t window_right) {
    const std::vector<TensorView> captured = views(captures);
    Inputs inputs;
    inputs.scale = static_cast<float>(scale);
    inputs.modification = {program, captured};
    if (block_states) inputs.block_mask = {view(*block_states), query_block, key_block};
    if (dropout_seed) inputs.dropout = {dropout_p, view(*dropout_seed)};
    if (query_starts) {
      inputs.packing = {view(*query_starts),
                        view(key_starts),
                        view(key_lengths),
                        view(page_table),
                        {window_left, window_right}};
    }
    inputs.query = rows(inputs, query);
    // A pool arrives as [pages, page_size, key_heads, dimension].
    inputs.key = page_table ? heads_first(view(key)) : rows(inputs, key);
    inputs.value = page_table ? heads_first(view(value)) : rows(inputs, value);
    return kernel(inputs, own...);
  }
};

attention::ExpectedBackward expected_backward(bool expects_backward, bool deterministic) {
  if (!expects_backward) return attention::ExpectedBackward::kNone;
  return deterministic ? attention::ExpectedBackward::kDeterministic
                       : attention::ExpectedBackward::kDefault;
}

void forward(Inputs& inputs, const Tensor& output, const Tensor& lse, const Tensor& lse_residual,
             const MaybeTensor& max_scores, const std::vector<int64_t>& trainable,
             bool deterministic, bool expects_backward) {
  inputs.modification.trainable = trainable;
  inputs.expected_backward = expected_backward(expects_backward, deterministic);
  const attention::Outputs outputs{rows(inputs, output), statistic(inputs, lse),
                                   statistic(inputs, lse_residual), statistic(inputs, max_scores)};
  attention::forward(inputs, outputs, CallScope(inputs.query.device).context());
}

// For a caller who wants only the output. The rows' statistics go to scratch space.
void forward_for_output(Inputs& inputs, const Tensor& output) {
  const TensorView result = rows(inputs, output);
  const int64_t batch = result.sizes[0];
  const int64_t heads = result.sizes[1];
  const int64_t queries = result.sizes[2];
  CallScope scope(result.device);
  void* scratch = scope.allocate(checked_product({2, batch, heads, queries, sizeof(float)}));
  const auto in_scratch = [&](int64_t number) {
    return TensorView{.data = static_cast<float*>(scratch) + number * batch * heads * queries,
                      .dtype = DType::kFloat32,
                      .device = result.device,
                      .rank = 3,
                      .sizes = {batch, heads, queries},
                      .strides = {heads * queries, queries, 1}};
  };
  attention::forward(inputs, {result, in_scratch(0), in_scratch(1)}, scope.context());
}

void backward(Inputs& inputs, const Tensor& grad_query, const Tensor& grad_key,
              const Tensor& grad_value, const std::vector<Tensor>& grad_captures,
              const Tensor& output, const Tensor& lse, const Tensor& lse_residual,
              const Tensor& grad_output, const MaybeTensor& grad_lse,
              const std::vector<int64_t>& trainable, bool deterministic) {
  inputs.modification.trainable = trainable;
  const std::vector<TensorView> capture_gradients = views(grad_captures);
  const attention::Outputs saved{rows(inputs, output), statistic(inputs, lse),
                                 statistic(inputs, lse_residual)};
  const attention::Gradients gradients{
      .output = rows(inputs, grad_output),
      .lse = statistic(inputs, grad_lse),
      .query = rows(inputs, grad_query),
      .key = rows(inputs, grad_key),
      .value = rows(inputs, grad_value),
      .captures = capture_gradients,
      .deterministic = deterministic,
  };
  attention::backward(inputs, saved, gradients, CallScope(inputs.query.device).context());
}

std::tuple<std::string, std::string, bool> explain(Inputs& inputs) {
  attention::Explanation explanation = attention::explain(inputs);
  return {std::move(explanation.backend), std::move(explanation.program), explanation.decodes};
}

void classify_blocks(const std::string& program, const std::vector<Tensor>& captures,
                     int64_t queries, int64_t keys, int64_t query_block, int64_t key_block,
                     const Tensor& states) {
  const std::vector<TensorView> captured = views(captures);
  attention::classify_blocks({program, captured}, queries, keys,
                             {view(states), query_block, key_block}, CallScope(states).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  const auto define = [&](const std::string& start, const char* results = "()") {
    library.def((start + std::string(kInputsSchema) + ") -> " + results).c_str());
  };
  define(
      "_flex_attention_into(Tensor(a!) output, Tensor(b!) lse, Tensor(c!) lse_residual, "
      "Tensor(d!)? max_scores, int[] trainable, bool deterministic, bool expects_backward, ");
  define("_flex_attention_output_into(Tensor(a!) output, ");
  define(
      "_flex_attention_backward_into(Tensor(a!) grad_query, Tensor(b!) grad_key, "
      "Tensor(c!) grad_value, Tensor(d!)[] grad_captures, Tensor output, Tensor lse, "
      "Tensor lse_residual, Tensor grad_output, Tensor? grad_lse, int[] trainable, "
      "bool deterministic, ");
  define("_explain_attention(", "(str, str, bool)");
  library.def(
      "_classify_blocks_into(str program, Tensor[] captures, int queries, int keys, "
      "int query_block, int key_block, Tensor(a!) states) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_flex_attention_into", KEEL_BOX(&WithInputs<forward>::call));
  library.impl("_flex_attention_output_into", KEEL_BOX(&WithInputs<forward_for_output>::call));
  library.impl("_flex_attention_backward_into", KEEL_BOX(&WithInputs<backward>::call));
  library.impl("_explain_attention", KEEL_BOX(&WithInputs<explain>::call));
  library.impl("_classify_blocks_into", KEEL_BOX(&classify_blocks));
}

}  // namespace keel::torch_binding
