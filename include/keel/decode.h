// Attention for generation: the last few tokens of each sequence against a cache of keys and
// values.
//
// Wrong arguments throw std::invalid_argument. Outputs are allocated by the caller.
#pragma once

#include <cstdint>
#include <optional>

#include "keel/attention.h"

namespace keel::attention {

// The lengths and the page table are read on their device. A length outside the cache's capacity is
// a fault, and so is a page within a length that is neither in the pool nor -1. The CPU throws for
// a fault. A GPU makes the sequence's results NaN, and a later call throws.
struct DecodeInputs {
  TensorView query;  // [batch, heads, queries, head_dim]
  // [batch, key_heads, capacity, head_dim], or with a page table [pages, key_heads, page_size,
  // ...].
  TensorView key;
  TensorView value;  // Like `key`, with a last dimension of its own.
  // int32 or int64 [batch]. They count the queries' own tokens: to the modification, query i is at
  // position length - queries + i. A negative position is a fault if the modification reads
  // positions and the window leaves that query a key.
  TensorView lengths;
  // int32 or int64 [batch, pages of a sequence]. Page -1 has been evicted: its keys are masked.
  std::optional<TensorView> page_table;
  float scale = 1;
  Modification modification;
  Window window{};
  int64_t splits = 0;    // How many parts of each sequence run side by side. Zero chooses.
  CacheScales scales{};  // The key and the value have the query's dtype, or are float8.
};

// A query with no keys has a zero output and an LSE of -inf.
struct DecodeOutputs {
  TensorView output;  // [batch, heads, queries, value_dim]
  TensorView lse;     // Contiguous float32 [batch, heads, queries]; the natural logarithm.
};

void decode(const DecodeInputs& inputs, const DecodeOutputs& outputs, const Context& context);

}  // namespace keel::attention
