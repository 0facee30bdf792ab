#include "attention/validate.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "attention/compiler/parse.h"
#include "attention/validate_sequences.h"
#include "base/argument.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/view.h"

namespace keel::attention {
namespace {

constexpr std::string_view kBlockMaskCreation = "create_block_mask";

// Extents up to this use 24-bit indices. The margin covers the overhang of a last tile.
constexpr int64_t kLongestNarrowExtent = (int64_t{1} << 24) - (int64_t{1} << 16);

// The public function that a call stands for.
std::string_view caller_of(const Inputs& inputs) {
  return inputs.packing ? "varlen_attn" : "flex_attention";
}

Shape validate_shapes(const Inputs& inputs) {
  const std::string_view op = caller_of(inputs);
  const TensorView& query = inputs.query;
  const TensorView& key = inputs.key;
  const TensorView& value = inputs.value;
  Argument(op, "query", query).has_dimensions(4, "[batch, heads, queries, head_dim]");
  require(is_real(type_of(query.dtype)), "{}: query must have a floating-point dtype, got {}", op,
          keel::name_of(query.dtype));
  require(!is_float8(query.dtype), "{}: query must not have an FP8 dtype, got {}", op,
          keel::name_of(query.dtype));
  const DType stored = inputs.packing ? cache_dtype(query, key) : query.dtype;
  Argument(op, "key", key)
      .has_dimensions(4, "[batch, key_heads, keys, head_dim]")
      .has_dtype(stored)
      .is_on(query.device);
  Argument(op, "value", value)
      .has_dimensions(4, "[batch, key_heads, keys, value_dim]")
      .has_dtype(stored)
      .is_on(query.device);

  const Shape shape = shape_of(query, key, value);
  const auto require_same = [op](std::string_view pair, std::string_view what, int64_t a,
                                 int64_t b) {
    require(a == b, "{}: {} must have the same {}, got {} and {}", op, pair, what, a, b);
  };
  const bool is_paged = inputs.packing && inputs.packing->page_table;
  if (!is_paged) require_same("query and key", "batch size", shape.batch, key.sizes[0]);
  require_same("query and key", "head dimension", shape.head_dim, key.sizes[3]);
  require_same("key and value", is_paged ? "number of pages" : "batch size", key.sizes[0],
               value.sizes[0]);
  require_same("key and value", "number of heads", shape.key_heads, value.sizes[1]);
  require_same("key and value", is_paged ? "page size" : "length", shape.keys, value.sizes[2]);
  return shape;
}

Argument validate_blocks(std::string_view op, const BlockMask& blocks, int64_t queries,
                         int64_t keys) {
  const Argument states(op, "the block mask", blocks.states);
  states.has_dimensions(4, "[batch, heads, query blocks, key blocks]").has_dtype(DType::kUInt8);
  const auto [smallest, largest] = std::minmax(blocks.query_block, blocks.key_block);
  require(smallest > 0 && largest < kExtentLimit,
          "{}: block sizes must be positive and below 2^31, got {} x {}", op, blocks.query_block,
          blocks.key_block);
  const int64_t rows = ceil_div(queries, blocks.query_block);
  const int64_t columns = ceil_div(keys, blocks.key_block);
  if (states.sizes()[2] != rows || states.sizes()[3] != columns) {
    states.reject(
        "have {} x {} blocks of size {} x {} for {} queries and {} keys, got {} x {}; "
        "create it for these lengths",
        rows, columns, blocks.query_block, blocks.key_block, queries, keys, states.sizes()[2],
        states.sizes()[3]);
  }
  return states;
}

DropoutRule validate_dropout(std::string_view op, const Dropout& dropout, Device device) {
  const double probability = dropout.probability;
  require(probability >= 0 && probability <= 1,
          "{}: the dropout probability must be in [0, 1], got {}", op, probability);
  Argument(op, "the dropout seed", dropout.seed)
      .has_shape({2})
      .has_dtype(DType::kInt64)
      .is_on(device)
      .is_contiguous();
  constexpr unsigned kLargestWord = std::numeric_limits<unsigned>::max();
  const double threshold = std::nearbyint(std::ldexp(probability, 32));
  if (threshold > kLargestWord) return {.threshold = kLargestWord, .scale = 0};
  return {.threshold = static_cast<unsigned>(threshold),
          .scale = static_cast<float>(1 / (1 - probability))};
}

void mark_trainable(std::string_view op, std::span<const int64_t> numbers,
                    std::span<CaptureType> captures) {
  int64_t previous = -1;
  for (const int64_t number : numbers) {
    require(number > previous && number < std::ssize(captures),
            "{}: the trainable captures must be ascending numbers below {}, got {}", op,
            captures.size(), numbers);
    CaptureType& capture = captures[number];
    require(is_real(type_of(capture.dtype)),
            "{}: captured tensor {} must have a floating-point dtype to be trainable, got {}", op,
            number, keel::name_of(capture.dtype));
    capture.trainable = true;
    previous = number;
  }
}

bool loads_from(const Program& program, int capture) {
  return std::any_of(program.graph.nodes.begin(), program.graph.nodes.end(), [&](const Node& node) {
    return node.op == Op::kLoad && node.index == capture;
  });
}

// `extents` are the batch size, the heads, the queries and the keys.
std::shared_ptr<const Program> compile_checked(std::string_view op,
                                               const Modification& modification, Device device,
                                               std::initializer_list<int64_t> extents,
                                               bool has_block_mask) {
  const auto capture = [&](int number) {
    return Argument(op, "captured tensor", modification.captures[number], number);
  };
  const auto count = static_cast<int>(modification.captures.size());

  Signature signature{.captures = {}, .has_block_mask = has_block_mask};
  signature.captures.reserve(count);
  int64_t longest = std::max(extents);
  for (int number = 0; number < count; ++number) {
    const TensorView& tensor = modification.captures[number];
    const Argument argument = capture(number);
    if (is_float8(tensor.dtype)) {
      argument.reject("not have an FP8 dtype, got {}", keel::name_of(tensor.dtype));
    }
    for (const int64_t size : argument.is_on(device).sizes()) longest = std::max(longest, size);
    signature.captures.push_back({tensor.dtype, tensor.rank});
  }
  mark_trainable(op, modification.trainable, signature.captures);
  signature.index_bits = longest <= kLongestNarrowExtent ? 24 : 31;
  std::shared_ptr<const Program> program = compile(modification.program, signature);

  // The kernels load even where the value is discarded, which an empty tensor does not allow.
  const bool has_pairs = std::min(extents) > 0;
  for (int number = 0; has_pairs && number < count; ++number) {
    const Argument argument = capture(number);
    if (argument.is_empty() && loads_from(*program, number)) {
      argument.reject("not be empty, since it is indexed, got shape {}", argument.sizes());
    }
  }
  return program;
}

void validate_gradient(std::string_view op, std::string_view name, const TensorView& gradient,
                       const TensorView& input) {
  Argument(op, name, gradient)
      .has_shape(sizes_of(input))
      .has_dtype(input.dtype)
      .is_on(input.device)
      .is_writable();
}

void validate_capture_gradients(std::string_view op, const Modification& modification,
                                std::span<const TensorView> gradients) {
  require(gradients.size() == modification.trainable.size(),
          "{}: each of the {} trainable captures must have a gradient, got {}", op,
          modification.trainable.size(), gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto number = static_cast<int>(modification.trainable[i]);
    const TensorView& capture = modification.captures[number];
    Argument(op, "the gradient of captured tensor", gradients[i], number)
        .has_shape(sizes_of(capture))
        .has_dtype(DType::kFloat32)
        .is_on(capture.device)
        .is_contiguous();
  }
}

}  // namespace

std::optional<std::string> why_not_dtype(const Problem& problem) {
  const DType dtype = problem.inputs.query.dtype;
  if (std::ranges::find(kWideFloats, dtype) != kWideFloats.end()) return std::nullopt;
  return fmt::format("the dtype must be float32, bfloat16 or float16, got {}",
                     keel::name_of(dtype));
}

Shape shape_of(const TensorView& query, const TensorView& key, const TensorView& value) {
  return {.batch = query.sizes[0],
          .heads = query.sizes[1],
          .key_heads = key.sizes[1],
          .queries = query.sizes[2],
          .keys = key.sizes[2],
          .head_dim = query.sizes[3],
          .value_dim = value.sizes[3]};
}

Argument validate_block_mask(std::string_view op, const BlockMask& blocks, const Shape& shape,
                             Device device) {
  const Argument states = validate_blocks(op, blocks, shape.queries, shape.keys);
  states.is_on(device);
  const int64_t batch = states.sizes()[0];
  const int64_t heads = states.sizes()[1];
  if (batch != 1 && batch != shape.batch) {
    states.reject("have a batch size of 1 or {}, got {}", shape.batch, batch);
  }
  if (heads != 1 && heads != shape.heads) {
    states.reject("have 1 or {} heads, got {}", shape.heads, heads);
  }
  return states;
}

Problem validate_problem(std::string_view op, const Inputs& inputs, const Shape& shape) {
  const Device device = inputs.query.device;
  require(shape.key_heads == 0 ? shape.heads == 0 : shape.heads % shape.key_heads == 0,
          "{}: query heads ({}) must be a multiple of key heads ({})", op, shape.heads,
          shape.key_heads);
  require(std::isfinite(inputs.scale), "{}: scale must be finite, got {}", op, inputs.scale);
  if (inputs.block_mask) validate_block_mask(op, *inputs.block_mask, shape, device);
  Problem problem{.inputs = inputs, .shape = shape, .program = nullptr};
  problem.program = compile_checked(op, inputs.modification, device,
                                    {problem.sequences(), shape.heads, shape.queries, shape.keys},
                                    inputs.block_mask.has_value());
  if (inputs.dropout) problem.dropout = validate_dropout(op, *inputs.dropout, device);
  return problem;
}

Argument like_output(std::string_view op, const Problem& problem, std::string_view name,
                     const TensorView& tensor) {
  const Shape& shape = problem.shape;
  return Argument(op, name, tensor)
      .has_shape({shape.batch, shape.heads, shape.queries, shape.value_dim})
      .has_dtype(problem.inputs.query.dtype)
      .is_on(problem.inputs.query.device);
}

Argument like_lse(std::string_view op, const Problem& problem, std::string_view name,
                  const TensorView& tensor) {
  const Shape& shape = problem.shape;
  return Argument(op, name, tensor)
      .has_shape({shape.batch, shape.heads, shape.queries})
      .has_dtype(DType::kFloat32)
      .is_on(problem.inputs.query.device);
}

Problem validate(const Inputs& inputs) {
  const std::string_view op = caller_of(inputs);
  Shape shape = validate_shapes(inputs);
  if (!inputs.packing) return validate_problem(op, inputs, shape);

  require(shape.batch == 1, "{}: packed sequences must have a batch size of 1, got {}", op,
          shape.batch);
  require(!inputs.block_mask, "{}: packed sequences must not have a block mask", op);
  const PackedKeys keys = validate_packing(op, *inputs.packing, inputs.key);
  shape.keys = keys.extent;
  Problem problem = validate_problem(op, inputs, shape);
  problem.keys = keys.source;
  problem.window = validate_window(op, inputs.packing->window);
  problem.op = device::Operator::kVarlenAttention;
  return problem;
}

void validate_saved(const Problem& problem, const Outputs& saved) {
  const std::string_view op = caller_of(problem.inputs);
  like_output(op, problem, "the output", saved.output);
  like_lse(op, problem, "the LSE", saved.lse).is_contiguous();
  like_lse(op, problem, "the LSE's residual", saved.lse_residual).is_contiguous();
}

void validate_outputs(const Problem& problem, const Outputs& outputs) {
  const std::string_view op = caller_of(problem.inputs);
  validate_saved(problem, outputs);
  Argument(op, "the output", outputs.output).is_writable();
  if (outputs.max_scores) {
    like_lse(op, problem, "max_scores", *outputs.max_scores).is_contiguous();
  }
}

void validate_gradients(const Problem& problem, const Gradients& gradients) {
  const std::string_view op = caller_of(problem.inputs);
  require(!problem.keys.page_table, "{}: there is no backward pass with a block_table", op);
  require(!is_float8(problem.inputs.key.dtype), "{}: there is no backward pass with float8 keys",
          op);
  require(!problem.inputs.eight_bit, "{}: there is no backward pass in 8 bits", op);
  like_output(op, problem, "the output's gradient", gradients.output);
  if (gradients.lse) like_lse(op, problem, "the LSE's gradient", *gradients.lse);
  validate_gradient(op, "the query's gradient", gradients.query, problem.inputs.query);
  validate_gradient(op, "the key's gradient", gradients.key, problem.inputs.key);
  validate_gradient(op, "the value's gradient", gradients.value, problem.inputs.value);
  validate_capture_gradients(op, problem.inputs.modification, gradients.captures);
}

MaskProblem validate_mask(const Modification& mask, int64_t queries, int64_t keys,
                          const BlockMask& blocks) {
  require(std::min(queries, keys) >= 0 && std::max(queries, keys) < kExtentLimit,
          "{}: lengths must be in [0, 2^31), got {} queries and {} keys", kBlockMaskCreation,
          queries, keys);
  validate_blocks(kBlockMaskCreation, blocks, queries, keys).is_contiguous();
  const TensorView& states = blocks.states;
  return {.mask = mask,
          .queries = queries,
          .keys = keys,
          .blocks = blocks,
          .program = compile_checked(kBlockMaskCreation, mask, states.device,
                                     {states.sizes[0], states.sizes[1], queries, keys},
                                     /*has_block_mask=*/false)};
}

}  // namespace keel::attention
