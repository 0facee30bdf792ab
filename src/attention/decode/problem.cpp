#include "attention/decode/problem.h"

#include "attention/validate.h"
#include "attention/validate_sequences.h"
#include "base/argument.h"
#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention {
namespace {

constexpr std::string_view kDecode = "decode";

int64_t validate_capacity(const DecodeInputs& inputs) {
  const int64_t batch = inputs.query.sizes[0];
  const TensorView& key = inputs.key;
  if (!inputs.page_table) {
    require(key.sizes[0] == batch,
            "decode: without a page table, query and key must have the same batch size, got {} "
            "and {}",
            batch, key.sizes[0]);
    return key.sizes[2];
  }
  return validate_page_table(kDecode, "page_table", *inputs.page_table, batch, key);
}

Shape validate_shapes(const DecodeInputs& inputs) {
  const TensorView& query = inputs.query;
  const TensorView& key = inputs.key;
  const std::string_view layout = inputs.page_table ? "[pages, key_heads, page_size, dimension]"
                                                    : "[batch, key_heads, capacity, dimension]";
  Argument(kDecode, "query", query)
      .has_dimensions(4, "[batch, heads, queries, head_dim]")
      .has_dtype_in(kWideFloats);
  Argument(kDecode, "key", key)
      .has_dimensions(4, layout)
      .has_shape({key.sizes[0], key.sizes[1], key.sizes[2], query.sizes[3]})
      .has_dtype(cache_dtype(query, key))
      .is_on(query.device);
  Argument(kDecode, "value", inputs.value)
      .has_dimensions(4, layout)
      .has_shape({key.sizes[0], key.sizes[1], key.sizes[2], inputs.value.sizes[3]})
      .has_dtype(cache_dtype(query, key))
      .is_on(query.device);
  validate_indices({kDecode, "lengths", inputs.lengths}, query.sizes[0], query.device);

  Shape shape = shape_of(query, key, inputs.value);
  shape.keys = validate_capacity(inputs);
  return shape;
}

}  // namespace

DecodeProblem validate(const DecodeInputs& inputs, const DecodeOutputs& outputs) {
  const Inputs common{.query = inputs.query,
                      .key = inputs.key,
                      .value = inputs.value,
                      .scale = inputs.scale,
                      .modification = inputs.modification,
                      .block_mask = std::nullopt};
  DecodeProblem problem{validate_problem(kDecode, common, validate_shapes(inputs)), inputs.splits};
  problem.keys = {
      .lengths = inputs.lengths,
      .page_table = inputs.page_table,
      .scales = validate_scales(kDecode, inputs.scales, problem.shape.batch, inputs.key)};
  problem.window = validate_window(kDecode, inputs.window);
  problem.op = device::Operator::kDecode;
  require(inputs.splits >= 0 && inputs.splits <= kMostSplits,
          "decode: splits must be from 0 to {}, got {}", kMostSplits, inputs.splits);
  like_output(kDecode, problem, "the output", outputs.output).is_writable();
  like_lse(kDecode, problem, "the LSE", outputs.lse).is_contiguous();
  return problem;
}

}  // namespace keel::attention
