// The pairs that a window keeps in one sequence: those between two diagonals.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/compiler/program.h"
#include "attention/cpu/tile.h"
#include "keel/attention.h"

namespace keel::attention::cpu {

class Band {
 public:
  Band() = default;

  // Query q's own key is q + `shift`.
  Band(Window window, int64_t shift)
      : least_(window.right < 0 ? -kUnbounded : -shift - window.right),
        greatest_(window.left < 0 ? kUnbounded : window.left - shift) {}

  // `distance` is the query less the key.
  bool keeps(int64_t distance) const { return least_ <= distance && distance <= greatest_; }

  bool keeps_all(const Tile& tile) const {
    const int64_t diagonal = tile.first_query - tile.first_key;
    return keeps(diagonal - (tile.keys - 1)) && keeps(diagonal + (tile.queries - 1));
  }

  // The most keys that one query sees.
  int64_t width() const { return greatest_ - least_ + 1; }

  // The queries before this one see no key.
  int64_t first_query() const { return least_; }

  // The columns of tiles, among `keys` keys, in which the queries of `row` see a key. There are
  // none if `upper` is below `lower`.
  IntRange columns(const Tile& row, int64_t keys) const {
    const int64_t first = std::max<int64_t>(row.first_query - greatest_, 0);
    const int64_t last = std::min(row.first_query + row.queries - 1 - least_, keys - 1);
    return first <= last ? IntRange{first / kTile, last / kTile} : IntRange{0, -1};
  }

 private:
  static constexpr int64_t kUnbounded = int64_t{1} << 34;  // Beyond any distance, plus a window.

  int64_t least_ = -kUnbounded;
  int64_t greatest_ = kUnbounded;
};

}  // namespace keel::attention::cpu
