// One pass over one layer on a GPU: its sizes, its stream, and plain products on that stream.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "rnn/cuda/arguments.h"
#include "rnn/problem.h"
#include "runtime/blas.h"
#include "runtime/call_stream.h"

namespace keel::rnn::cuda {

// The gradients of the biases before the last addition: [parts, slots, hidden], as sums.
struct BiasSums {
  const void* data = nullptr;
  int parts = 0;
};

class Call {
 public:
  Call(const Layer& layer, const Context& context);

  // Scratch with a row for each step of each sequence.
  struct Matrix {
    void*& data;
    int64_t columns;
    bool is_needed;
  };

  // Together with the products' workspace, since an allocation costs as much as a launch.
  void allocate(std::initializer_list<Matrix> matrices);

  void clear(void* data, int64_t elements) const;

  // With no terms, it clears whole rows of the result.
  void multiply(void* result, int64_t result_stride, std::array<int64_t, 3> rows_terms_columns,
                const runtime::DenseOperand& left, const runtime::DenseOperand& right) const;

  // The first so many sequences take a turn. All take turn -1, which is the initial state.
  int sequences_at(int64_t turn) const;

  // The size of Turn::carried.
  int64_t carried_bytes() const;

  const Layer& layer;
  const Problem problem;
  const int64_t gate_stride;
  const runtime::CallStream stream;

 private:
  char* workspace_ = nullptr;
};

// The size of a sum of such elements.
constexpr int sum_bytes(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

}  // namespace keel::rnn::cuda
