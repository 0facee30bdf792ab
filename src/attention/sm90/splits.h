// A backward pass with few tiles of keys would leave multiprocessors idle, or end with one long
// item. Each tile's queries are then split among several items.
#pragma once

#include <cstdint>

namespace keel::attention::sm90 {

struct KeyItems {
  int64_t count = 0;
  int64_t query_tiles = 0;  // Of one item, in all the heads of its group, if none were masked.
  double density = 1;       // The share of those that the mask leaves.
};

// How many items to make of each. One, unless more are clearly faster.
int choose_splits(const KeyItems& items, int multiprocessors);

}  // namespace keel::attention::sm90
