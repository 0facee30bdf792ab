#include "rnn/sm80/products.h"

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "rnn/cuda/alignment.h"
#include "rnn/sm80/source.h"

namespace keel::rnn::sm80 {
namespace {

void multiply_by_panels(const runtime::DenseProduct& product, Precision precision, void* workspace,
                        const runtime::Stream& stream) {
  const auto& left = product.left;
  const auto& right = product.right;
  const int64_t lengths = left.row_stride | right.row_stride |
                          (left.transposed ? product.rows : product.terms) |
                          (right.transposed ? product.terms : product.columns);
  const ProductVariant variant{precision, left.transposed, right.transposed,
                               lengths % 4 == 0 && cuda::are_aligned(16, {left.data, right.data})};

  const int64_t tiles =
      ceil_div(product.rows, kPanelLines) * ceil_div(product.columns, kPanelLines);
  const ProductArguments arguments{
      .left = {static_cast<const float*>(left.data), left.row_stride, product.rows},
      .right = {static_cast<const float*>(right.data), right.row_stride, product.columns},
      .terms = product.terms,
      .result = static_cast<float*>(product.result),
      .result_stride = product.result_stride,
      .partial_sums = static_cast<float*>(workspace),
      .splits = product_splits(tiles, product.terms, runtime::device_info(stream))};
  jit::launch<product_source>(
      variant, {static_cast<unsigned>(tiles * arguments.splits), kThreads, kPanelSharedBytes},
      stream, &arguments);
  if (arguments.splits == 1) return;
  const auto blocks = static_cast<unsigned>(ceil_div(product.rows * product.columns, kThreads));
  jit::launch<partial_sums_source>(std::monostate{}, {blocks, kThreads}, stream, &arguments);
}

}  // namespace

void multiply(runtime::DenseProduct product, const Problem& problem, void* workspace,
              const runtime::Stream& stream) {
  if (multiplies_itself(problem, runtime::device_info(stream.device))) {
    multiply_by_panels(product, problem.precision, workspace, stream);
    return;
  }
  product.tf32 = problem.dtype == DType::kFloat32 && problem.precision == Precision::kTf32;
  runtime::multiply(product, workspace, stream);
}

}  // namespace keel::rnn::sm80
