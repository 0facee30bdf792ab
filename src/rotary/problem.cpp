#include "rotary/problem.h"

#include <array>
#include <string_view>

#include "base/argument.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/fault.h"
#include "base/view.h"

namespace keel::rotary {
namespace {

constexpr std::string_view kOp = "apply_rotary";
constexpr std::array kIndexTypes{DType::kInt32, DType::kInt64};

// Returns the number of sequences.
int64_t validate_sequences(const Inputs& inputs) {
  const Device device = inputs.x.device;
  int64_t sequences = inputs.x.sizes[0];
  if (inputs.cu_seq) {
    const Argument cu_seq(kOp, "cu_seqlens", *inputs.cu_seq);
    cu_seq.has_dimensions(1, "[sequences + 1]").has_dtype_in(kIndexTypes).is_on(device);
    if (cu_seq.is_empty()) cu_seq.reject("start with 0, got an empty tensor");
    sequences = inputs.cu_seq->sizes[0] - 1;
  }
  if (inputs.offsets) {
    Argument(kOp, "seqlen_offsets", *inputs.offsets)
        .has_shape({sequences})
        .has_dtype_in(kIndexTypes)
        .is_on(device);
  }
  return sequences;
}

void validate_tables(const Inputs& inputs, int64_t head_dim) {
  const TensorView& cos = inputs.cos;
  Argument(kOp, "cos", cos)
      .has_dimensions(2, "[positions, rotary_dim / 2]")
      .has_dtype_in(kWideFloats)
      .is_on(inputs.x.device);
  Argument(kOp, "sin", inputs.sin).has_shape(sizes_of(cos)).has_dtype(cos.dtype).is_on(cos.device);
  require(2 * cos.sizes[1] <= head_dim,
          "{}: the rotary dimension must be at most the head dimension, {}, got {}", kOp, head_dim,
          2 * cos.sizes[1]);
}

Features features_of(const TensorView& tensor) {
  const int last = tensor.rank - 1;
  return {tensor.data, tensor.rank == 4 ? tensor.strides[0] : 0, tensor.strides[last - 2],
          tensor.strides[last - 1], tensor.strides[last]};
}

Table table_of(const TensorView& table) { return {table.data, table.strides[0], table.strides[1]}; }

Indices indices_of(const std::optional<TensorView>& tensor) {
  if (!tensor) return {};
  const bool is_wide = tensor->dtype == DType::kInt64;
  return {is_wide ? nullptr : static_cast<const int*>(tensor->data),
          is_wide ? static_cast<const long long*>(tensor->data) : nullptr, tensor->strides[0]};
}

// If the host knows the positions, a GPU need not report them later.
void check_known_positions(const Rotation& rotation) {
  if (rotation.rows == 0 || rotation.offsets.exists() || rotation.cu_seq.exists()) return;
  for (const int row : {0, rotation.tokens - 1}) {
    throw_if_any(rotation.check(rotation.position_of(row)));
  }
}

}  // namespace

Problem validate(const Inputs& inputs, const TensorView& output) {
  const TensorView& x = inputs.x;
  Argument(kOp, "x", x)
      .has_dimensions(inputs.cu_seq ? 3 : 4, inputs.cu_seq ? "[tokens, heads, head_dim]"
                                                           : "[batch, tokens, heads, head_dim]")
      .has_dtype_in(kWideFloats);
  Argument(kOp, "the output", output)
      .has_shape(sizes_of(x))
      .has_dtype(x.dtype)
      .is_on(x.device)
      .is_writable();
  const int64_t tokens = x.sizes[x.rank - 3];
  const int64_t heads = x.sizes[x.rank - 2];
  const int64_t head_dim = x.sizes[x.rank - 1];
  require(heads * head_dim < kExtentLimit,
          "{}: a token must have fewer than 2^31 features, got {} heads of {}", kOp, heads,
          head_dim);
  const int64_t turned_heads = inputs.turned_heads.value_or(heads);
  require(0 <= turned_heads && turned_heads <= heads,
          "{}: the heads to turn must be from 0 to {}, got {}", kOp, heads, turned_heads);
  validate_tables(inputs, head_dim);

  const bool is_in_place = output.data == x.data;
  const int64_t pairs = inputs.cos.sizes[1];
  const Rotation rotation{
      .from = features_of(x),
      .to = features_of(output),
      .rows = inputs.cu_seq ? tokens : x.sizes[0] * tokens,
      .tokens = static_cast<int>(tokens),
      .heads = static_cast<int>(is_in_place ? turned_heads : heads),
      .turned_heads = static_cast<int>(turned_heads),
      .pairs = static_cast<int>(pairs),
      .copied_features = static_cast<int>(is_in_place ? 0 : head_dim - 2 * pairs),
      .cos = table_of(inputs.cos),
      .sin = table_of(inputs.sin),
      .positions = static_cast<int>(inputs.cos.sizes[0]),
      .interleaved = inputs.interleaved,
      .conjugate = inputs.conjugate,
      .sequences = static_cast<int>(validate_sequences(inputs)),
      .offset = inputs.offset,
      .offsets = indices_of(inputs.offsets),
      .cu_seq = indices_of(inputs.cu_seq),
      .advances = inputs.advances};
  check_known_positions(rotation);
  return {rotation, x.dtype, inputs.cos.dtype};
}

}  // namespace keel::rotary
