// The sequences in a cache: their lengths, and where their keys lie.
#pragma once

#include "attention/cuda/decode_arguments.h"
#include "attention/cuda/kernels/program.cuh"

namespace keel::attention::cuda {

// An element's 32-bit words, the lowest first.
KEEL_DEVICE const u32* words_of(const IndexTensor& tensor, int row, int column) {
  const i64 offset = row * tensor.strides[0] + column * tensor.strides[1];
  return static_cast<const u32*>(tensor.data) + (tensor.is_wide ? 2 * offset : offset);
}

struct Sequence {
  int length;
  int first_position;  // Of its first query. It may be negative.
};

KEEL_DEVICE Sequence sequence_of(const DecodeArguments& arguments, int batch) {
  const int capacity = arguments.program.keys;
  if (arguments.lengths.data == nullptr) return {capacity, 0};
  const u32* words = words_of(arguments.lengths, batch, 0);
  const i64 given = arguments.lengths.is_wide ? i64(u64{words[1]} << 32 | words[0]) : int(words[0]);
  const int length = op::min(op::max(given, i64{0}), i64{capacity});
  return {length, length - arguments.results.queries};
}

struct Place {
  u32 slot;
  u32 page[2];  // The words of its number, unchecked, so that nothing waits for them before a use.

  KEEL_DEVICE bool is_in(const DecodeArguments& arguments) const {
    return page[1] == 0 && page[0] < arguments.pages;
  }
};

KEEL_DEVICE Place place_of(const DecodeArguments& arguments, int batch, u32 key) {
  if (arguments.page_table.data == nullptr) return {key, {u32(batch), 0}};
  const u32* words = words_of(arguments.page_table, batch, key / arguments.page_size);
  Place place{key % arguments.page_size, {words[0], 0}};
  if (arguments.page_table.is_wide) place.page[1] = words[1];
  return place;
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
