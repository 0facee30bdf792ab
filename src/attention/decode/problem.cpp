#include "attention/decode/problem.h"

#include <array>
#include <cmath>

#include "attention/validate.h"
#include "base/argument.h"
#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention {
namespace {

constexpr std::string_view kDecode = "decode";
constexpr std::array kIndexTypes{DType::kInt32, DType::kInt64};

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
  const int64_t pages = inputs.page_table->sizes[1];
  Argument(kDecode, "page_table", *inputs.page_table)
      .has_dimensions(2, "[batch, pages of a sequence]")
      .has_shape({batch, pages})
      .has_dtype_in(kIndexTypes)
      .is_on(inputs.query.device);
  require(pages * key.sizes[2] < kExtentLimit,
          "decode: a sequence's pages must hold fewer than 2^31 keys, got {} pages of {}", pages,
          key.sizes[2]);
  return pages * key.sizes[2];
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
      .has_dtype(query.dtype)
      .is_on(query.device);
  Argument(kDecode, "value", inputs.value)
      .has_dimensions(4, layout)
      .has_shape({key.sizes[0], key.sizes[1], key.sizes[2], inputs.value.sizes[3]})
      .has_dtype(query.dtype)
      .is_on(query.device);
  Argument(kDecode, "lengths", inputs.lengths)
      .has_shape({query.sizes[0]})
      .has_dtype_in(kIndexTypes)
      .is_on(query.device);

  const Shape shape{.batch = query.sizes[0],
                    .heads = query.sizes[1],
                    .key_heads = key.sizes[1],
                    .queries = query.sizes[2],
                    .keys = validate_capacity(inputs),
                    .head_dim = query.sizes[3],
                    .value_dim = inputs.value.sizes[3]};
  require(shape.key_heads == 0 ? shape.heads == 0 : shape.heads % shape.key_heads == 0,
          "decode: query heads ({}) must be a multiple of key heads ({})", shape.heads,
          shape.key_heads);
  return shape;
}

}  // namespace

DecodeProblem validate(const DecodeInputs& inputs, const DecodeOutputs& outputs) {
  const Shape shape = validate_shapes(inputs);
  const Device device = inputs.query.device;
  require(std::isfinite(inputs.scale), "decode: scale must be finite, got {}", inputs.scale);
  require(inputs.splits >= 0 && inputs.splits <= kMostSplits,
          "decode: splits must be from 0 to {}, got {}", kMostSplits, inputs.splits);
  Argument(kDecode, "the output", outputs.output)
      .has_shape({shape.batch, shape.heads, shape.queries, shape.value_dim})
      .has_dtype(inputs.query.dtype)
      .is_on(device)
      .is_writable();
  Argument(kDecode, "the LSE", outputs.lse)
      .has_shape({shape.batch, shape.heads, shape.queries})
      .has_dtype(DType::kFloat32)
      .is_on(device)
      .is_contiguous();

  DecodeProblem problem;
  problem.inputs.query = inputs.query;
  problem.inputs.key = inputs.key;
  problem.inputs.value = inputs.value;
  problem.inputs.scale = inputs.scale;
  problem.inputs.modification = inputs.modification;
  problem.shape = shape;
  problem.program = validate_modification(kDecode, inputs.modification, device, shape);
  problem.lengths = inputs.lengths;
  problem.page_table = inputs.page_table;
  problem.splits = inputs.splits;
  return problem;
}

}  // namespace keel::attention
