// Joins the softmaxes of one row over separate keys: those of a block's warps, and in a kernel of
// its own those of the splits. The order is fixed, so the bits are too.
#pragma once

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/kernels/strided.cuh"
#include "device/grid.cuh"

namespace keel::attention::cuda {

using namespace device;

// One column of a row's output, not yet divided by the softmax's sum.
struct PartialOutput {
  PartialSoftmax softmax{-kInfinity, 0};
  float value = 0;
};

// exp(score - max). A row with no score yet must not compute -inf - -inf.
KEEL_DEVICE float relative_weight(float score, float max) {
  return fast_exp2(__fsub_rn(score, max == -kInfinity ? 0 : max) * kLog2E);
}

// Joins `read(i)` for each i below `count`, with `kAtOnce` reads in flight.
template <int kAtOnce, class Read>
KEEL_DEVICE PartialOutput merge(int count, Read read) {
  PartialOutput total;
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    PartialOutput parts[kAtOnce + 1] = {total};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < count) parts[i + 1] = read(first + i);
    }
    total = {};
#pragma unroll
    for (const PartialOutput& part : parts) {
      total.softmax.max = fmaxf(total.softmax.max, part.softmax.max);
    }
#pragma unroll
    for (const PartialOutput& part : parts) {
      const float weight = relative_weight(part.softmax.max, total.softmax.max);
      total.softmax.sum += weight * part.softmax.sum;
      total.value += weight * part.value;
    }
  }
  return total;
}

struct DecodeRow {
  int batch;
  int head;
  int query;
  int first_query;  // Of a packed sequence.

  // Among the rows of the splits' results.
  KEEL_DEVICE i64 number(const DecodeResults& results) const {
    return (i64{batch} * results.heads + head) * results.queries + query;
  }

  KEEL_DEVICE i64 part(const DecodeResults& results, int split) const {
    return number(results) * results.splits + split;
  }

  template <class Element>
  KEEL_DEVICE Element& element(const StridedTensor& tensor, int column) const {
    return row_of<Element>(tensor, batch, head, first_query + query)[column * tensor.strides[3]];
  }
};

KEEL_DEVICE void write_lse(const DecodeResults& results, const DecodeRow& row,
                           PartialSoftmax softmax) {
  const auto [max, sum] = softmax;
  const float log_sum = logf(sum);
  const float lse = __fadd_rn(max, log_sum);
  const i64 index = row.batch * results.lse_strides[0] + row.head * results.lse_strides[1] +
                    row.first_query + row.query;
  results.lse[index] = lse;
  if (results.lse_residual != nullptr) {
    results.lse_residual[index] = sum == 0 ? 0 : __fsub_rn(max, lse) + log_sum;
  }
}

template <class Element>
KEEL_DEVICE void write_output(const DecodeResults& results, const DecodeRow& row, int column,
                              const PartialOutput& total) {
  const float sum = total.softmax.sum;
  row.element<Element>(results.output, column) =
      round_to<Element>(sum == 0 ? 0 : total.value / sum);
  if (column == 0) write_lse(results, row, total.softmax);
}

// The only split of a row is its result, and several wait for merge_splits.
template <class Element>
KEEL_DEVICE void write_split(const DecodeResults& results, const DecodeRow& row, int split,
                             int column, const PartialOutput& total) {
  if (results.splits == 1) {
    write_output<Element>(results, row, column, total);
    return;
  }
  const i64 part = row.part(results, split);
  results.sums[part * results.value_dim + column] = total.value;
  if (column == 0) results.softmaxes[part] = total.softmax;
}

// A block for each row, or for all the rows of one head of a packed sequence.
template <class Element, int kAtOnce>
KEEL_DEVICE void merge_splits(const DecodeResults& results) {
  const int blocks_for_head = results.sequences == nullptr ? results.queries : 1;
  const int slice = blockIdx.x / blocks_for_head;
  DecodeRow row{slice / results.heads, slice % results.heads, int(blockIdx.x % blocks_for_head), 0};
  int end = row.query + 1;
  await_previous_kernel();
  if (results.sequences != nullptr) {
    const Sequence& sequence = results.sequences[row.batch];
    row.first_query = sequence.first_query;
    end = sequence.queries > results.queries ? 0 : sequence.queries;
  }
#pragma unroll 1
  for (; row.query < end; ++row.query) {
    const i64 first = row.number(results) * results.splits;
    for (int column = threadIdx.x; column < results.value_dim; column += kDecodeThreads) {
      const PartialOutput total = merge<kAtOnce>(results.splits, [&](int split) {
        return PartialOutput{results.softmaxes[first + split],
                             results.sums[(first + split) * results.value_dim + column]};
      });
      write_output<Element>(results, row, column, total);
    }
  }
}

}  // namespace keel::attention::cuda
