// Makes the results of a query NaN, once an audit has found a fault in its row.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/basics.cuh"
#include "device/fault.cuh"
#include "device/types.cuh"

namespace keel::attention::cuda {

using namespace device;

template <class Arguments>
KEEL_DEVICE void spoil(const Arguments& arguments, i64 batch, i64 head, i64 query) {
  const int bytes = arguments.element_bytes;
  const auto& strides = arguments.output.tensor.strides;
  u8* output = static_cast<u8*>(arguments.output.tensor.data) +
               (batch * strides[0] + head * strides[1] + query * strides[2]) * bytes;
  // All ones are NaN in every format.
  for (int i = 0; i < arguments.output.columns * bytes; ++i) {
    output[i / bytes * strides[3] * bytes + i % bytes] = 0xff;
  }
  const i64 index = (batch * arguments.heads + head) * arguments.queries + query;
  arguments.totals.lse[index] = kNaN;
  if (arguments.totals.max_scores != nullptr) arguments.totals.max_scores[index] = kNaN;
}

// A thread takes a row.
KEEL_DEVICE void spoil_marked_row(const MarkedRowsArguments& arguments) {
  const i64 row = i64{blockIdx.x} * kSupportThreads + threadIdx.x;
  if (row >= arguments.rows || !(arguments.marks[row] > -kInfinity)) return;
  const i64 query = row % arguments.queries;
  const i64 slice = row / arguments.queries;
  report(arguments.faults, FaultKind::kScoreIndex, query);
  spoil(arguments, slice / arguments.heads, slice % arguments.heads, query);
}

}  // namespace keel::attention::cuda
