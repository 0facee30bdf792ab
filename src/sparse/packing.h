// The sizes of a packed weight. docs/reference/sparse.md gives the layout.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace keel::sparse {

// `meta` is a run of slabs. Each describes 128 columns, with 16 bytes for every row.
inline constexpr int64_t kSlabColumns = 128;
inline constexpr int64_t kSlabRowBytes = 16;

// The positions of eight rows are the least that TMA loads, so each group starts at such a run.
inline constexpr int64_t kGroupRowMultiple = 8;

constexpr int64_t values_per_row(int64_t in_features) { return round_up(in_features, 32) / 2; }
constexpr int64_t meta_rows(int64_t out_features) { return round_up(out_features, 64); }
constexpr int64_t meta_columns(int64_t in_features) {
  return ceil_div(in_features, kSlabColumns) * kSlabRowBytes;
}

constexpr int64_t meta_offset(int64_t out_features, int64_t row, int64_t slab) {
  return (slab * meta_rows(out_features) + row) * kSlabRowBytes;
}

}  // namespace keel::sparse
