// Where a row lies in global memory.
#pragma once

#include "attention/cuda/kernels/strided.cuh"
#include "attention/sm80/arguments.h"

namespace keel::attention::sm80 {

struct Row {
  int batch;
  int head;
  int index;

  KEEL_DEVICE Row moved(int rows) const { return {batch, head, index + rows}; }
};

template <class Element>
KEEL_DEVICE Element* start_of(const StridedTensor& tensor, Row row) {
  return row_of<Element>(tensor, row.batch, row.head, row.index);
}

// A query's place in a tensor like the LSE.
KEEL_DEVICE i64 index_of(const ProgramArguments& program, Row query) {
  return i64{query.batch * program.heads + query.head} * program.queries + query.index;
}

// Zeros for a query that does not exist.
KEEL_DEVICE Statistics statistics_of(const BackwardArguments& arguments, Row query) {
  const ProgramArguments& program = arguments.operands.program;
  return query.index < program.queries ? arguments.statistics[index_of(program, query)]
                                       : Statistics{};
}

// What the forward pass returns for a query besides its output. Its whole quad calls this.
KEEL_DEVICE void store_totals(const ForwardArguments& arguments, Row query, float lse,
                              float lse_residual, float max_score) {
  const ProgramArguments& program = arguments.operands.program;
  if (lane_index() % 4 != 0 || query.index >= program.queries) return;
  const i64 index = index_of(program, query);
  arguments.lse[index] = lse;
  arguments.lse_residual[index] = lse_residual;
  if (arguments.max_scores != nullptr) arguments.max_scores[index] = max_score;
}

}  // namespace keel::attention::sm80
