// The private operators of sparse linear layers. They fill tensors that the public ones, in
// python/torchkeel/sparse/_operators.py, allocate.
#include "keel/sparse.h"

#include <array>

#include "base/dtype.h"
#include "base/error.h"
#include "base/view.h"
#include "convert.h"
#include "operators.h"
#include "sparse/experts.h"
#include "sparse/masters.h"

namespace keel::torch_binding {
namespace {

void quantize_rows(const Tensor& input, Tensor& quantized, Tensor& scale) {
  sparse::quantize_rows(view(input), view(quantized), view(scale), CallScope(input).context());
}

void compress(const Tensor& weight, Tensor& values, Tensor& meta, MaybeTensor& fault) {
  sparse::compress(view(weight), {view(values), view(meta)}, view(fault),
                   CallScope(weight).context());
}

void decompress(const Tensor& values, const Tensor& meta, Tensor& weight) {
  sparse::decompress({view(values), view(meta)}, view(weight), CallScope(values).context());
}

void apply_pattern(const Tensor& weight, const Tensor& meta, Tensor& output) {
  sparse::apply_pattern(view(weight), view(meta), view(output), CallScope(weight).context());
}

void quantize_kept(const Tensor& weight, const Tensor& meta, Tensor& values, Tensor& scale) {
  sparse::quantize_kept(view(weight), {view(values), view(meta)}, view(scale),
                        CallScope(weight).context());
}

void scaled_linear(const Tensor& input, const Tensor& input_scale, const Tensor& values,
                   const Tensor& meta, const Tensor& weight_scale, const MaybeTensor& bias,
                   const MaybeTensor& offsets, bool fast_accum, Tensor& output) {
  const sparse::Linear linear{.input = view(input),
                              .input_scale = view(input_scale),
                              .weight = {view(values), view(meta)},
                              .weight_scale = view(weight_scale),
                              .bias = view(bias),
                              .fast_accum = fast_accum,
                              .offsets = view(offsets)};
  sparse::scaled_linear(linear, view(output), CallScope(input).context());
}

// [..., columns] as [rows, columns]. It is a matrix already, or else contiguous.
TensorView as_matrix(TensorView tensor) {
  if (tensor.rank == 2) return tensor;
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) rows *= tensor.sizes[dim];
  tensor.sizes = {rows, tensor.sizes[tensor.rank - 1]};
  tensor.rank = 2;
  set_contiguous_strides(tensor);
  return tensor;
}

// `quantize_rows` and `scaled_linear` in one call, with the quantised rows in scratch space.
// `values` are the weight's bytes.
Tensor quantized_linear(const Tensor& input, const Tensor& values, bool is_e5m2, const Tensor& meta,
                        const Tensor& weight_scale, const MaybeTensor& bias, bool fast_accum,
                        torch::headeronly::ScalarType dtype) {
  TensorView layout = view(input);
  require(layout.rank > 0, "SparseLinear: the input must have at least 1 dimension, got shape []");
  const TensorView rows = as_matrix(layout);
  TensorView weight = view(values);
  require(size_of(weight.dtype) == 1, "SparseLinear: the buffer `values` must hold bytes, got {}",
          name_of(weight.dtype));
  weight.dtype = is_e5m2 ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
  layout.sizes[layout.rank - 1] = weight.sizes[0];
  Tensor output =
      allocate(contiguous_layout(dtype_of(dtype), layout.device, sizes_of(layout)), "output");
  CallScope scope(rows.device);
  const sparse::Linear linear{
      .input = scope.scratch(DType::kFloat8E4M3, sizes_of(rows)),
      .input_scale = scope.scratch(DType::kFloat32, std::array{rows.sizes[0]}),
      .weight = {weight, view(meta)},
      .weight_scale = view(weight_scale),
      .bias = view(bias),
      .fast_accum = fast_accum};
  sparse::quantize_rows(rows, linear.input, linear.input_scale, scope.context());
  sparse::scaled_linear(linear, as_matrix(view(output)), scope.context());
  return output;
}

void route(const Tensor& choices, Tensor& offsets, Tensor& sources, Tensor& places) {
  sparse::route(view(choices), {view(offsets), view(sources), view(places)},
                CallScope(choices).context());
}

Tensor gated_experts(const Tensor& input, const Tensor& choices, const Tensor& weights,
                     int64_t count, int64_t inner, const Tensor& up_values, const Tensor& up_meta,
                     const Tensor& up_scale, bool up_fast_accum, const Tensor& down_values,
                     const Tensor& down_meta, const Tensor& down_scale, bool down_fast_accum) {
  const sparse::Experts experts{
      .input = view(input),
      .choices = view(choices),
      .weights = view(weights),
      .count = count,
      .inner = inner,
      .gate_up = {{view(up_values), view(up_meta)}, view(up_scale), up_fast_accum},
      .down = {{view(down_values), view(down_meta)}, view(down_scale), down_fast_accum}};
  const TensorView& rows = experts.input;
  Tensor output = allocate(contiguous_layout(rows.dtype, rows.device, sizes_of(rows)), "output");
  sparse::run_experts(experts, view(output), CallScope(input).context());
  return output;
}

}  // namespace

KEEL_REGISTER(as_operator<quantize_rows>("_quantize_rows_into"),
              as_operator<compress>("_compress_into"), as_operator<decompress>("_decompress_into"),
              as_operator<apply_pattern>("_apply_pattern_into"),
              as_operator<quantize_kept>("_quantize_kept_into"),
              as_operator<scaled_linear>("_scaled_linear_into"),
              as_operator<quantized_linear>("_quantized_linear"), as_operator<route>("_route_into"),
              as_operator<gated_experts>("_gated_experts"))

}  // namespace keel::torch_binding
