// Checks the tensors that say where sequences lie, for varlen_attn and decode. No value in them is
// read. Each function throws std::invalid_argument for a wrong argument.
#pragma once

#include <cstdint>
#include <string_view>

#include "attention/problem.h"
#include "base/argument.h"

namespace keel::attention {

// An int32 or int64 tensor on `device`, with one element for each of `count` things.
void validate_indices(const Argument& indices, int64_t count, Device device);

// Returns how many keys one sequence's pages hold. `pool` is [pages, key_heads, page_size, ...].
int64_t validate_page_table(std::string_view op, std::string_view name, const TensorView& table,
                            int64_t sequences, const TensorView& pool);

// A side that is longer than any sequence becomes -1.
Window validate_window(std::string_view op, Window window);

// That of a cache's keys and values: `key`'s if it is float8, and otherwise `query`'s.
DType cache_dtype(const TensorView& query, const TensorView& key);

// Returns them broadcast to [sequences, key_heads].
CacheScales validate_scales(std::string_view op, const CacheScales& scales, int64_t sequences,
                            const TensorView& key);

struct PackedKeys {
  KeySource source;
  int64_t extent = 0;  // For Shape::keys.
};

// The query and the key have been checked.
PackedKeys validate_packing(std::string_view op, const Packing& packing, const TensorView& key);

}  // namespace keel::attention
