// A sequence's rows, and the one source of keys and values: dense, packed or paged.
#pragma once

#include "attention/cuda/arguments.h"
#include "device/arithmetic.cuh"
#include "device/fault.cuh"
#include "device/float8.cuh"
#include "device/warp.cuh"

namespace keel::attention::cuda {

using namespace device;

// What a kernel is compiled for: the types and the widths of keel::attention::cuda::Operands.
template <class QueryElement, class StoredElement, int kQueryKey, int kValue>
struct OperandTypes {
  using Element = QueryElement;
  using CacheElement = StoredElement;
  static constexpr int kQkWidth = kQueryKey;
  static constexpr int kValueWidth = kValue;
  static constexpr bool kIsQuantized = !kSame<Element, CacheElement>;
};

// An index as its two 32-bit words, so that nothing waits for a load before the first use.
struct Index {
  u32 low;
  u32 high;  // Zero unless the tensor is wide.

  KEEL_DEVICE static Index at(const IndexTensor& tensor, int row, int column = 0) {
    const i64 offset = row * tensor.strides[0] + column * tensor.strides[1];
    const u32* words =
        static_cast<const u32*>(tensor.data) + (tensor.is_wide ? 2 * offset : offset);
    return {__ldg(words), tensor.is_wide ? __ldg(words + 1) : 0};
  }

  KEEL_DEVICE i64 value_in(const IndexTensor& tensor) const {
    return tensor.is_wide ? i64(u64{high} << 32 | low) : int(low);
  }
};

KEEL_DEVICE i64 read_index(const IndexTensor& tensor, int i) {
  return Index::at(tensor, i).value_in(tensor);
}

KEEL_DEVICE Sequence dense_sequence(const ProgramArguments& program, int batch) {
  return {batch, 0, program.queries, 0, program.keys, program.keys};
}

// `value`, or NaN for a faulty sequence.
template <bool kPacked>
KEEL_DEVICE float poisoned(float value, const Sequence& sequence) {
  return kPacked && sequence.keys == kFaulty ? kNaN : value;
}

// Consecutive rows of one head of a tensor. Only the first `count`, if any, may be touched.
struct Rows {
  int batch;
  int head;
  int first;
  int count;

  KEEL_DEVICE Rows moved(int rows) const { return {batch, head, first + rows, count - rows}; }
};

template <bool kPacked>
KEEL_DEVICE Rows query_rows(const Sequence& sequence, int head, int query) {
  return Rows{kPacked ? 0 : sequence.number, head, sequence.first_query, sequence.queries}.moved(
      query);
}

template <bool kPacked>
KEEL_DEVICE Rows key_rows(const Sequence& sequence, int key_head, int key) {
  return Rows{kPacked ? 0 : sequence.number, key_head, sequence.first_key, sequence.keys}.moved(
      key);
}

// With the unused ones, whose gradients are zero.
template <bool kPacked>
KEEL_DEVICE Rows key_slots(const Sequence& sequence, int key_head, int key) {
  Rows rows = key_rows<kPacked>(sequence, key_head, key);
  rows.count = sequence.key_slots - key;
  return rows;
}

// A query's place in a tensor like the LSE.
KEEL_DEVICE i64 index_of(const ProgramArguments& program, const Rows& query) {
  return i64{query.batch * program.heads + query.head} * program.queries + query.first;
}

// For scratch memory with one slice for each batch and head.
template <bool kPacked>
KEEL_DEVICE u32 slice_of(const ProgramArguments& program, const Sequence& sequence, int head) {
  return (kPacked ? 0 : sequence.number * program.heads) + head;
}

// Where a key lies among the first and the third dimension of its tensor.
struct Place {
  Index page;  // Unchecked.
  u32 slot;

  KEEL_DEVICE bool is_in(const PageTable& table) const {
    return page.high == 0 && page.low < table.pages;
  }

  // For a place that is not in the pool. Reports a fault unless its page has been evicted.
  KEEL_DEVICE bool report_if_faulty(const SequenceArguments& sequences) const {
    const i64 number = page.value_in(sequences.page_table.numbers);
    if (number != -1) report(sequences.faults, FaultKind::kPage, number);
    return number != -1;
  }
};

// `key` is below the sequence's length.
template <class Program>
KEEL_DEVICE Place place_of(const ProgramArguments& program, const Sequence& sequence, u32 key) {
  if constexpr (Program::kPaged) {
    const PageTable& table = program.sequences.page_table;
    return {Index::at(table.numbers, sequence.number, key / table.page_size),
            key % table.page_size};
  }
  const Rows row = key_rows<Program::kPacked>(sequence, 0, key);
  return {{u32(row.batch), 0}, u32(row.first)};
}

// The keys of a tile whose pages are missing.
template <int kKeys>
struct Holes {
  static constexpr int kWords = ceil_div(kKeys, kWarpSize);

  u32 bits[kWords];
  float score;  // -inf for evicted pages, or NaN if any of them is a fault.

  KEEL_DEVICE bool any() const {
    u32 all = 0;
#pragma unroll
    for (const u32 word : bits) all |= word;
    return all != 0;
  }
};

// A warp looks up a tile of paged keys, and reports the faults among them.
template <class Program, int kKeys>
KEEL_DEVICE Holes<kKeys> find_holes(const ProgramArguments& program, const Sequence& sequence,
                                    int first_key) {
  Holes<kKeys> holes;
  const int count = min(kKeys, sequence.keys - first_key);
  bool is_faulty = false;
#pragma unroll
  for (int word = 0; word < holes.kWords; ++word) {
    const int i = word * kWarpSize + lane_index_here();
    const Place place = place_of<Program>(program, sequence, first_key + min(i, count - 1));
    const bool is_hole = i < count && !place.is_in(program.sequences.page_table);
    if (is_hole) is_faulty |= place.report_if_faulty(program.sequences);
    holes.bits[word] = __ballot_sync(kAllLanes, is_hole);
  }
  holes.score = __any_sync(kAllLanes, is_faulty) ? kNaN : -kInfinity;
  return holes;
}

}  // namespace keel::attention::cuda
