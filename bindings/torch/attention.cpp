// Attention's private operators, under the public ones in python/torchkeel/attention/_operators.py.
// They allocate their results and rearrange tensors, since either would cost Python microseconds.
#include "keel/attention.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/argument.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "convert.h"
#include "operators.h"

namespace keel::torch_binding {
namespace {

TensorView in_batch_of_one(TensorView tensor) {
  const int kept = std::min(tensor.rank, kMaxRank - 1);
  std::shift_right(tensor.sizes.begin(), tensor.sizes.begin() + kept + 1, 1);
  std::shift_right(tensor.strides.begin(), tensor.strides.begin() + kept + 1, 1);
  tensor.rank = kept + 1;
  tensor.sizes[0] = 1;
  tensor.strides[0] = tensor.sizes[1] * tensor.strides[1];
  return tensor;
}

// Keeps the order of `tensor`'s dimensions in memory, if its rows are contiguous. The fake kernels
// say the same, with `empty_in_layout_of`.
Tensor allocate_like(const Tensor& tensor, int64_t last_size, const char* purpose) {
  TensorView layout = view(tensor);
  const int last = std::max(layout.rank, 1) - 1;
  std::array<int, kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  if (layout.strides[last] == 1 && std::ranges::count(strides_of(layout), 0) == 0) {
    std::ranges::sort(std::span(order).first(last), {},
                      [&](int dim) { return std::pair(-layout.strides[dim], dim); });
  }
  layout.sizes[last] = last_size;
  int64_t elements = 1;
  for (int place = last; place >= 0; --place) {
    layout.strides[order[place]] = elements;
    elements = checked_product({elements, std::max<int64_t>(layout.sizes[order[place]], 1)});
  }
  return allocate(layout, purpose);
}

// Which dense tensors are [batch, tokens, heads, dimension]. As in _dense.py.
enum class TokensFirst : uint8_t { kNone, kAll, kOutput };

// The core's inputs, and how the caller lays out its tensors.
struct Call {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  TokensFirst tokens_first = TokensFirst::kNone;
  bool deterministic = false;
  attention::Inputs inputs{};

  Tensor allocate_output() const {
    const int64_t value_dim = inputs.value.sizes[3];
    if (tokens_first != TokensFirst::kOutput) return allocate_like(query, value_dim, "output");
    const TensorView& rows = inputs.query;
    const std::array sizes{rows.sizes[0], rows.sizes[2], rows.sizes[1], value_dim};
    return allocate(contiguous_layout(rows.dtype, rows.device, sizes), "output");
  }

  // The sizes of a statistic: [batch, heads, queries].
  std::span<const int64_t> row_sizes() const { return std::span(inputs.query.sizes).first(3); }

  Tensor allocate_statistic() const {
    const auto sizes = row_sizes().subspan(inputs.packing ? 1 : 0);
    return allocate(contiguous_layout(DType::kFloat32, inputs.query.device, sizes), "LSE");
  }

  // An operand or its gradient. Packed ones arrive as [tokens, heads, dimension].
  TensorView rows(const Tensor& tensor) const {
    if (inputs.packing) return heads_first(in_batch_of_one(view(tensor)));
    return tokens_first == TokensFirst::kAll ? heads_first(view(tensor)) : view(tensor);
  }

  // The output or its gradient.
  TensorView output_rows(const Tensor& tensor) const {
    return tokens_first == TokensFirst::kOutput ? heads_first(view(tensor)) : rows(tensor);
  }

  // A tensor like the LSE. Packed ones arrive as [heads, tokens].
  TensorView statistic(const Tensor& tensor) const {
    return inputs.packing ? in_batch_of_one(view(tensor)) : view(tensor);
  }

  std::optional<TensorView> statistic(const MaybeTensor& tensor) const {
    return tensor ? std::optional(statistic(*tensor)) : std::nullopt;
  }
};

// `run` takes the arguments of `kernel` after its first, then a traced program with its captures,
// and then the fields of `Inputs` in _operators.py. `run_dense` takes only the first few, since
// torch converts each argument twice on its way here.
template <auto kernel>
struct WithInputs;

template <typename Result, typename... Own, Result (*kernel)(Call&, Own...)>
struct WithInputs<kernel> {
  static Result run(Own... own, const std::string& program, const std::vector<Tensor>& captures,
                    const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                    const MaybeTensor& block_states, int64_t query_block, int64_t key_block,
                    const MaybeTensor& dropout_seed, double dropout_p,
                    const MaybeTensor& query_starts, const MaybeTensor& key_starts,
                    const MaybeTensor& key_lengths, const MaybeTensor& page_table,
                    int64_t window_left, int64_t window_right, bool tokens_first,
                    bool deterministic, const MaybeTensor& key_scale,
                    const MaybeTensor& value_scale, bool eight_bit) {
    const std::vector<TensorView> captured = views(captures);
    Call call{query, key, value, tokens_first ? TokensFirst::kAll : TokensFirst::kNone,
              deterministic};
    attention::Inputs& inputs = call.inputs;
    inputs.scale = static_cast<float>(scale);
    inputs.modification = {program, captured};
    inputs.eight_bit = eight_bit;
    if (block_states) inputs.block_mask = {view(*block_states), query_block, key_block};
    if (dropout_seed) inputs.dropout = {dropout_p, view(*dropout_seed)};
    if (query_starts) {
      inputs.packing = {view(*query_starts),         view(key_starts),
                        view(key_lengths),           view(page_table),
                        {window_left, window_right}, {view(key_scale), view(value_scale)}};
    }
    inputs.query = call.rows(query);
    // A pool arrives as [pages, page_size, key_heads, dimension].
    inputs.key = page_table ? heads_first(view(key)) : call.rows(key);
    inputs.value = page_table ? heads_first(view(value)) : call.rows(value);
    return kernel(call, own...);
  }

  static Result run_dense(Own... own, const std::string& program,
                          const std::vector<Tensor>& captures, const Tensor& query,
                          const Tensor& key, const Tensor& value, double scale,
                          int64_t tokens_first, bool deterministic) {
    const std::vector<TensorView> captured = views(captures);
    Call call{query, key, value, static_cast<TokensFirst>(tokens_first), deterministic};
    call.inputs = {.query = call.rows(query),
                   .key = call.rows(key),
                   .value = call.rows(value),
                   .scale = static_cast<float>(scale),
                   .modification = {program, captured},
                   .block_mask = {}};
    return kernel(call, own...);
  }
};

attention::ExpectedBackward expected_backward(bool expects_backward, bool deterministic) {
  if (!expects_backward) return attention::ExpectedBackward::kNone;
  return deterministic ? attention::ExpectedBackward::kDeterministic
                       : attention::ExpectedBackward::kDefault;
}

// The output, the LSE, its residual, and the greatest scores if they are wanted.
std::tuple<Tensor, Tensor, Tensor, MaybeTensor> forward(Call& call, bool wants_max_scores,
                                                        const std::vector<int64_t>& trainable,
                                                        bool expects_backward) {
  call.inputs.modification.trainable = trainable;
  call.inputs.expected_backward = expected_backward(expects_backward, call.deterministic);
  std::tuple results{call.allocate_output(), call.allocate_statistic(), call.allocate_statistic(),
                     wants_max_scores ? call.allocate_statistic() : MaybeTensor()};
  const auto& [output, lse, lse_residual, max_scores] = results;
  const attention::Outputs outputs{call.output_rows(output), call.statistic(lse),
                                   call.statistic(lse_residual), call.statistic(max_scores)};
  attention::forward(call.inputs, outputs, CallScope(call.inputs.query.device).context());
  return results;
}

// For a caller who wants only the output. The rows' statistics go to scratch space.
Tensor forward_for_output(Call& call) {
  Tensor output = call.allocate_output();
  CallScope scope(call.inputs.query.device);
  const attention::Outputs outputs{call.output_rows(output),
                                   scope.scratch(DType::kFloat32, call.row_sizes()),
                                   scope.scratch(DType::kFloat32, call.row_sizes())};
  attention::forward(call.inputs, outputs, scope.context());
  return output;
}

// `statistics` is [2, batch, heads, queries]: the LSE and its residual in one allocation.
attention::Outputs outputs_of(const Call& call, const Tensor& output, const Tensor& statistics) {
  const TensorView both = view(statistics);
  Argument("flex_attention", "the saved statistics", both)
      .has_shape({2, call.row_sizes()[0], call.row_sizes()[1], call.row_sizes()[2]})
      .is_contiguous();
  TensorView lse = contiguous_layout(both.dtype, both.device, call.row_sizes());
  TensorView residual = lse;
  lse.data = both.data;
  residual.data = static_cast<std::byte*>(both.data) + lse.numel() * size_of(lse.dtype);
  return {call.output_rows(output), lse, residual};
}

// The output, and the statistics that `backward_from_output` needs.
std::tuple<Tensor, Tensor> forward_for_training(Call& call) {
  call.inputs.expected_backward = expected_backward(true, call.deterministic);
  const Device device = call.inputs.query.device;
  const auto rows = call.row_sizes();
  const std::array<int64_t, 4> sizes{2, rows[0], rows[1], rows[2]};
  std::tuple results{call.allocate_output(),
                     allocate(contiguous_layout(DType::kFloat32, device, sizes), "LSE")};
  const auto& [output, statistics] = results;
  attention::forward(call.inputs, outputs_of(call, output, statistics),
                     CallScope(device).context());
  return results;
}

using OperandGradients = std::tuple<Tensor, Tensor, Tensor>;

// It also adds to `grad_captures`.
OperandGradients differentiate(const Call& call, const attention::Outputs& saved,
                               const Tensor& grad_output, const MaybeTensor& grad_lse = {},
                               std::span<const TensorView> grad_captures = {}) {
  const attention::Inputs& inputs = call.inputs;
  OperandGradients results{allocate_like(call.query, inputs.query.sizes[3], "gradients"),
                           allocate_like(call.key, inputs.key.sizes[3], "gradients"),
                           allocate_like(call.value, inputs.value.sizes[3], "gradients")};
  const auto& [grad_query, grad_key, grad_value] = results;
  const attention::Gradients gradients{
      .output = call.output_rows(grad_output),
      .lse = call.statistic(grad_lse),
      .query = call.rows(grad_query),
      .key = call.rows(grad_key),
      .value = call.rows(grad_value),
      .captures = grad_captures,
      .deterministic = call.deterministic,
  };
  attention::backward(inputs, saved, gradients, CallScope(inputs.query.device).context());
  return results;
}

OperandGradients backward(Call& call, const Tensor& output, const Tensor& lse,
                          const Tensor& lse_residual, const Tensor& grad_output,
                          const MaybeTensor& grad_lse, const std::vector<int64_t>& trainable,
                          const std::vector<Tensor>& grad_captures) {
  call.inputs.modification.trainable = trainable;
  const attention::Outputs saved{call.output_rows(output), call.statistic(lse),
                                 call.statistic(lse_residual)};
  return differentiate(call, saved, grad_output, grad_lse, views(grad_captures));
}

OperandGradients backward_from_output(Call& call, const Tensor& output, const Tensor& statistics,
                                      const Tensor& grad_output) {
  return differentiate(call, outputs_of(call, output, statistics), grad_output);
}

std::tuple<std::string, std::string, bool> explain(Call& call) {
  attention::Explanation explanation = attention::explain(call.inputs);
  return {std::move(explanation.backend), std::move(explanation.program), explanation.decodes};
}

void classify_blocks(const std::string& program, const std::vector<Tensor>& captures,
                     int64_t queries, int64_t keys, int64_t query_block, int64_t key_block,
                     Tensor& states) {
  const std::vector<TensorView> captured = views(captures);
  attention::classify_blocks({program, captured}, queries, keys,
                             {view(states), query_block, key_block}, CallScope(states).context());
}

}  // namespace

KEEL_REGISTER(as_operator<WithInputs<forward>::run>("_flex_attention"),
              as_operator<WithInputs<forward_for_output>::run>("_flex_attention_output"),
              as_operator<WithInputs<backward>::run>("_flex_attention_backward"),
              as_operator<WithInputs<forward_for_training>::run_dense>("_dense_attention"),
              as_operator<WithInputs<forward_for_output>::run_dense>("_dense_attention_output"),
              as_operator<WithInputs<backward_from_output>::run_dense>("_dense_attention_backward"),
              as_operator<WithInputs<explain>::run>("_explain_attention"),
              as_operator<classify_blocks>("_classify_blocks_into"))

}  // namespace keel::torch_binding
