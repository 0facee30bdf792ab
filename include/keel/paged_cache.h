// Appending keys and values to a paged cache, which `decode` and packed attention then read.
//
// Wrong arguments throw std::invalid_argument. So do wrong values inside the tensors: on the CPU at
// the call, before anything changes, and on a GPU later, as keel/check.h describes. There a
// sequence that causes a fault keeps its length.
#pragma once

#include <cstdint>
#include <optional>

#include "keel/attention.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::attention {

struct PagedCache {
  TensorView key;      // [pages, key_heads, page_size, head_dim]
  TensorView value;    // [pages, key_heads, page_size, value_dim]
  TensorView lengths;  // int32 [batch]
  // int32 [batch, pages of a sequence], with -1 for no page. Without it, sequence b has page b.
  std::optional<TensorView> page_table;
  std::optional<TensorView> is_shared;  // bool [pages]. Writing to a shared page is a fault.
  CacheScales scales{};
  // Like `lengths`, which is then only read. It gets each length plus the number of new tokens,
  // even for a sequence that is idle or causes a fault. Not with NewTokens::sequence.
  std::optional<TensorView> new_lengths{};
};

// They have the cache's dtype. A float8 cache also takes wider floats, which it divides by its
// scales and rounds. A finite one that is then too large is a fault. They come in one of three
// forms:
//
// - With `cu_seq`, they are packed: [tokens, key_heads, dimension].
// - With `sequence`, they are [1, key_heads, tokens, dimension], for that sequence.
// - With neither, they are [batch, key_heads, tokens, dimension]. The rows of idle sequences, which
//   have no tokens and no pages, are padding.
struct NewTokens {
  TensorView key;
  TensorView value;
  // int32 or int64 [batch + 1]: 0, and then the end of each sequence's tokens. Tokens after the
  // last end are padding.
  std::optional<TensorView> cu_seq;
  std::optional<int64_t> sequence;
};

// Stores each sequence's new tokens after its last one, and advances its length.
void append(const NewTokens& tokens, const PagedCache& cache, const Context& context);

}  // namespace keel::attention
