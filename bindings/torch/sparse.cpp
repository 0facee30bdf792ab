// The private operators of sparse linear layers. They fill tensors that the public ones, in
// python/torchkeel/sparse/_operators.py, allocate.
#include "keel/sparse.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void quantize_rows(const Tensor& input, const Tensor& quantized, const Tensor& scale) {
  sparse::quantize_rows(view(input), view(quantized), view(scale), CallScope(input).context());
}

void compress(const Tensor& weight, const Tensor& values, const Tensor& meta,
              const MaybeTensor& fault) {
  sparse::compress(view(weight), {view(values), view(meta)}, view(fault),
                   CallScope(weight).context());
}

void decompress(const Tensor& values, const Tensor& meta, const Tensor& weight) {
  sparse::decompress({view(values), view(meta)}, view(weight), CallScope(values).context());
}

void scaled_linear(const Tensor& input, const Tensor& input_scale, const Tensor& values,
                   const Tensor& meta, const Tensor& weight_scale, const MaybeTensor& bias,
                   bool fast_accum, const Tensor& output) {
  const sparse::Linear linear{.input = view(input),
                              .input_scale = view(input_scale),
                              .weight = {view(values), view(meta)},
                              .weight_scale = view(weight_scale),
                              .bias = view(bias),
                              .fast_accum = fast_accum};
  sparse::scaled_linear(linear, view(output), CallScope(input).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def("_quantize_rows_into(Tensor input, Tensor(a!) quantized, Tensor(b!) scale) -> ()");
  library.def(
      "_compress_into(Tensor weight, Tensor(a!) values, Tensor(b!) meta, Tensor(c!)? fault) -> ()");
  library.def("_decompress_into(Tensor values, Tensor meta, Tensor(a!) weight) -> ()");
  library.def(
      "_scaled_linear_into(Tensor input, Tensor input_scale, Tensor values, Tensor meta, "
      "Tensor weight_scale, Tensor? bias, bool fast_accum, Tensor(a!) output) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_quantize_rows_into", KEEL_BOX(&quantize_rows));
  library.impl("_compress_into", KEEL_BOX(&compress));
  library.impl("_decompress_into", KEEL_BOX(&decompress));
  library.impl("_scaled_linear_into", KEEL_BOX(&scaled_linear));
}

}  // namespace keel::torch_binding
