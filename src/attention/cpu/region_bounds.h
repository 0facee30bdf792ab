// The least and greatest of a mask's values over a region of pairs, which range analysis starts
// from.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "attention/cpu/interpreter.h"
#include "base/arithmetic.h"
#include "base/memo.h"

namespace keel::attention::cpu {

// The pairs of one batch and head, cut into blocks.
struct Grid {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t query_block = kTile;
  int64_t key_block = kTile;

  int64_t rows() const { return ceil_div(queries, query_block); }
  int64_t columns() const { return ceil_div(keys, key_block); }
};

// One row of a grid's blocks. All the grids of a call have the same block sizes.
struct BlockRow {
  Grid grid;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t row = 0;
};

// A segment tree: the bounds over any run of its leaves, in logarithmic time.
class BoundsTree {
 public:
  explicit BoundsTree(const std::vector<Bounds>& leaves);

  Bounds over(IntRange leaves) const;

 private:
  std::vector<Bounds> nodes_;  // Node i joins nodes 2i and 2i + 1. The leaves are the second half.
};

// One of Program::bounded. The threads of a call share it.
struct BoundedValue {
  BoundedValue(const Program& program, NodeId node, const Bindings& bindings,
               const Kernels& kernels);

  Op op;
  Dependence dependence;
  Routine routine;
  // For a value of the key or the distance. By batch and head, if it depends on them, and lengths.
  using Slice = std::array<int64_t, 4>;
  mutable Memo<Slice, std::shared_ptr<const BoundsTree>> trees;
};

// Reads the bounds of one value. Each thread has its own.
class RegionBounds {
 public:
  explicit RegionBounds(const BoundedValue& value);

  void move_to(const BlockRow& row);

  // Over the row's queries and these keys, which are whole blocks.
  Bounds over(IntRange keys) const;

 private:
  Bounds scan(IntRange indices);
  Bounds scan_block_states(IntRange keys) const;
  std::shared_ptr<const BoundsTree> build_tree();
  int64_t distance_unit() const;

  const BoundedValue& value_;
  const Axis axis_;
  std::optional<Interpreter> interpreter_;  // Unless the value is a leaf of the graph.
  BlockRow row_;
  IntRange queries_;
  Bounds over_queries_;  // For a value of the query.
  BoundedValue::Slice slice_{};
  std::shared_ptr<const BoundsTree> tree_;
};

}  // namespace keel::attention::cpu
