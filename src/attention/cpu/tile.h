// The unit of work, and how its values lie in memory.
//
// A tile is stored transposed: a row for each key and a column for each query. Vectors then run
// along the queries, so the softmax needs no reduction across lanes, and keys and values are only
// ever broadcast, which needs no packing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/cpu/matrix.h"

namespace keel::attention::cpu {

// Queries and keys in a tile. Its scores fill half of a 32 KiB level-1 cache.
inline constexpr int kTile = 64;
inline constexpr int kTileArea = kTile * kTile;

// The side of a tile that starts at `first` and may not pass `end`.
constexpr int side_from(int64_t first, int64_t end) {
  return static_cast<int>(std::min<int64_t>(kTile, end - first));
}

struct Tile {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first_query = 0;
  int64_t first_key = 0;
  int queries = kTile;
  int keys = kTile;
};

// How a value is stored. Bools are int32 zeros and ones.
enum class Lane : uint8_t { kInt32, kInt64, kFloat, kDouble };

constexpr int size_of(Lane lane) { return lane == Lane::kInt64 || lane == Lane::kDouble ? 8 : 4; }

// A value for each pair of a tile, stored once however often it repeats.
struct Operand {
  const void* data = nullptr;
  // In elements. It is 0 for a value of the query alone, and -1 for one of the distance alone.
  int row_step = kTile;
  // 0 where each row is one value, repeated to fill a vector.
  int column_mask = -1;

  template <typename T>
  const T* at(int row, int column) const {
    return static_cast<const T*>(data) + (ptrdiff_t{row} * row_step + (column & column_mask));
  }
};

}  // namespace keel::attention::cpu
