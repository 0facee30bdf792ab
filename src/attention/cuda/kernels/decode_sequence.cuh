// The sequence that a block or a warp of a decoding kernel works on.
#pragma once

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/kernels/program.cuh"
#include "attention/cuda/kernels/validity.cuh"

namespace keel::attention::cuda {

struct DecodeSequence : Sequence {
  int first_position;  // Of its first query. It may be negative.

  // A negative position is never shown to a program that reads it.
  KEEL_DEVICE int position(int query) const { return op::max(first_position + query, 0); }
};

// It has no queries if it is left to the tiles.
template <class Program>
KEEL_DEVICE DecodeSequence sequence_of(const DecodeArguments& arguments, int batch) {
  const SequenceArguments& sequences = arguments.program.sequences;
  const int queries = arguments.results.queries;
  if constexpr (Program::kPacked) {
    Sequence sequence = sequences.packed[batch];
    if (sequence.queries > queries) sequence.queries = 0;
    return {sequence, 0};
  }
  const int capacity = arguments.program.keys;
  if (arguments.lengths.data == nullptr) return {{batch, 0, queries, 0, capacity, capacity}, 0};

  const i64 length = read_index(arguments.lengths, batch);
  const bool fits = length >= 0 && length <= capacity;
  const bool sees_keys_from_before_the_start =
      length > 0 && length < queries && sequences.band.right > 0 && arguments.reads_query;
  if (fits && !sees_keys_from_before_the_start) {
    return {{batch, 0, queries, 0, int(length), capacity}, int(length) - queries};
  }
  report(sequences.faults, fits ? FaultKind::kPosition : FaultKind::kLength,
         fits ? length - queries : length);
  return {{batch, 0, queries, 0, kFaulty, capacity}, 0};
}

// Whether a key has a page. If it has none for a fault, that is reported and `is_faulty` is set.
template <class Program>
KEEL_DEVICE bool has_page(const ProgramArguments& program, const Place& place, bool& is_faulty) {
  if (!Program::kPaged || place.is_in(program.sequences.page_table)) return true;
  is_faulty |= place.report_if_faulty(program.sequences);
  return false;
}

// Takes the number of a task apart, the fastest index first.
struct Digits {
  u32 rest;

  KEEL_DEVICE int take(u32 count) {
    const int digit = rest % count;
    rest /= count;
    return digit;
  }
};

}  // namespace keel::attention::cuda
