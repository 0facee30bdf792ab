#include "rnn/cuda/call.h"

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "rnn/sm80/products.h"

namespace keel::rnn::cuda {

namespace {

// TF32 would gain the smallest layers nothing, and cuDNN's results for them are exact too.
Problem exact_if_small(Problem problem) {
  constexpr int kMostUnits = 32;
  if (problem.precision == Precision::kTf32 && problem.hidden <= kMostUnits &&
      problem.inputs <= 2 * kMostUnits)
    problem.precision = Precision::kIeee;
  return problem;
}

}  // namespace

Call::Call(const Layer& layer, const Context& context)
    : layer(layer),
      problem(exact_if_small(problem_of(layer))),
      gate_stride(problem.slots() * problem.hidden),
      stream(layer.input.device.index, context) {}

void Call::allocate(std::initializer_list<Matrix> matrices) {
  const auto bytes_of = [&](const Matrix& matrix) {
    return matrix.is_needed
               ? checked_product({problem.rows(), matrix.columns, size_of(problem.dtype)})
               : 0;
  };
  Offsets all(runtime::kScratchAlignment);
  all.reserve(runtime::kProductWorkspaceBytes);
  Offsets placed = all;
  for (const Matrix& matrix : matrices) all.reserve(bytes_of(matrix));
  workspace_ = stream.allocate<char>(all.end());
  for (const Matrix& matrix : matrices) {
    if (matrix.is_needed) matrix.data = workspace_ + placed.reserve(bytes_of(matrix));
  }
}

void Call::clear(void* data, int64_t elements) const {
  runtime::fill_bytes(data, 0, elements * size_of(problem.dtype), stream);
}

void Call::multiply(void* result, int64_t result_stride, std::array<int64_t, 3> rows_terms_columns,
                    const runtime::DenseOperand& left, const runtime::DenseOperand& right) const {
  const auto [rows, terms, columns] = rows_terms_columns;
  if (rows == 0 || columns == 0) return;
  if (terms == 0) return clear(result, rows * result_stride);
  sm80::multiply({.dtype = problem.dtype,
                  .rows = rows,
                  .columns = columns,
                  .terms = terms,
                  .left = left,
                  .right = right,
                  .result = result,
                  .result_stride = result_stride},
                 problem, workspace_, stream);
}

int Call::sequences_at(int64_t turn) const {
  return static_cast<int>(problem.padding > 0 && turn >= 0 ? layer.batch_sizes[turn]
                                                           : problem.batch);
}

int64_t Call::carried_bytes() const {
  return problem.batch * round_up(problem.hidden, 4) * sum_bytes(problem.dtype);
}

}  // namespace keel::rnn::cuda
