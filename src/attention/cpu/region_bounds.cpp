// A value of the key has a leaf for each block of keys. A value of the distance has one for each
// diagonal of unit x unit squares, where the unit divides both sides of a block. Any run of blocks
// is then exactly a run of leaves.
#include "attention/cpu/region_bounds.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "attention/cpu/bound_tensors.h"

namespace keel::attention::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Bounds kNoValues{
    .lower = {.integer = std::numeric_limits<int64_t>::max(), .real = kInfinity},
    .upper = {.integer = std::numeric_limits<int64_t>::min(), .real = -kInfinity}};

// Widens both fields, whichever the type. std::min and std::max keep a first argument that is NaN.
void include(Bounds& bounds, const Bounds& other) {
  auto& [lower, upper] = bounds;
  lower.integer = std::min(lower.integer, other.lower.integer);
  upper.integer = std::max(upper.integer, other.upper.integer);
  const bool has_nan = std::isnan(other.lower.real);
  lower.real = has_nan ? other.lower.real : std::min(lower.real, other.lower.real);
  upper.real = has_nan ? other.upper.real : std::max(upper.real, other.upper.real);
}

Bounds bounds_of(IntRange range) {
  return {Scalar::of_int(range.lower), Scalar::of_int(range.upper)};
}

IntRange block_of(int64_t index, int64_t size, int64_t length) {
  return {index * size, std::min((index + 1) * size, length) - 1};
}

}  // namespace

BoundsTree::BoundsTree(const std::vector<Bounds>& leaves) : nodes_(leaves.size(), kNoValues) {
  nodes_.insert(nodes_.end(), leaves.begin(), leaves.end());
  for (int64_t node = std::ssize(nodes_) - 1; node > 1; --node) {
    include(nodes_[node / 2], nodes_[node]);
  }
}

Bounds BoundsTree::over(IntRange leaves) const {
  Bounds bounds = kNoValues;
  int64_t first = std::ssize(nodes_) / 2 + leaves.lower;
  int64_t end = std::ssize(nodes_) / 2 + leaves.upper + 1;
  for (; first < end; first /= 2, end /= 2) {
    if (first % 2 == 1) include(bounds, nodes_[first++]);
    if (end % 2 == 1) include(bounds, nodes_[--end]);
  }
  return bounds;
}

BoundedValue::BoundedValue(const Program& program, NodeId node, const Bindings& bindings,
                           const Kernels& kernels)
    : op(program.graph[node].op),
      dependence(program.graph.dependence[node]),
      routine(lower(program, std::array{node}, bindings, kernels)) {}

RegionBounds::RegionBounds(const BoundedValue& value)
    : value_(value), axis_(axis_of(value.dependence)) {
  if (value.op != Op::kQuery && value.op != Op::kKey && value.op != Op::kBlockState) {
    interpreter_.emplace(value.routine);
  }
}

void RegionBounds::move_to(const BlockRow& row) {
  row_ = row;
  queries_ = block_of(row.row, row.grid.query_block, row.grid.queries);
  if (axis_ == Axis::kQuery) {
    over_queries_ = interpreter_ ? scan(queries_) : bounds_of(queries_);
  } else if (interpreter_) {
    const BoundedValue::Slice slice{(value_.dependence & kOnBatch) != 0 ? row.batch : 0,
                                    (value_.dependence & kOnHead) != 0 ? row.head : 0,
                                    row.grid.queries, row.grid.keys};
    if (!tree_ || slice != slice_) tree_ = value_.trees.get(slice, [&] { return build_tree(); });
    slice_ = slice;
  }
}

Bounds RegionBounds::over(IntRange keys) const {
  const Grid& grid = row_.grid;
  if (axis_ == Axis::kQuery) return over_queries_;
  if (value_.op == Op::kKey) return bounds_of(keys);
  if (value_.op == Op::kBlockState) return scan_block_states(keys);
  if (axis_ == Axis::kKey) {
    return tree_->over({keys.lower / grid.key_block, keys.upper / grid.key_block});
  }
  const int64_t unit = distance_unit();
  const int64_t main_diagonal = (grid.keys - 1) / unit;
  return tree_->over({main_diagonal + queries_.lower / unit - keys.upper / unit,
                      main_diagonal + queries_.upper / unit - keys.lower / unit});
}

int64_t RegionBounds::distance_unit() const {
  return std::gcd(row_.grid.query_block, row_.grid.key_block);
}

std::shared_ptr<const BoundsTree> RegionBounds::build_tree() {
  const Grid& grid = row_.grid;
  std::vector<Bounds> leaves;
  if (axis_ == Axis::kKey) {
    for (int64_t column = 0; column < grid.columns(); ++column) {
      leaves.push_back(scan(block_of(column, grid.key_block, grid.keys)));
    }
  } else {
    const int64_t unit = distance_unit();
    for (int64_t middle = -((grid.keys - 1) / unit) * unit; middle < grid.queries; middle += unit) {
      leaves.push_back(scan(
          {std::max(middle - unit, -grid.keys) + 1, std::min(middle + unit, grid.queries) - 1}));
    }
  }
  return std::make_shared<const BoundsTree>(leaves);
}

// `indices` are queries, keys or distances, whichever the value depends on.
Bounds RegionBounds::scan(IntRange indices) {
  const bool along_keys = axis_ == Axis::kKey;
  Bounds bounds = kNoValues;
  for (int64_t start = indices.lower; start <= indices.upper; start += kTile) {
    // Against key 0, a query's index is its distance.
    interpreter_->move_to({row_.batch, row_.head, along_keys ? 0 : start, along_keys ? start : 0});
    for (int index = 0; index < kTile && start + index <= indices.upper; ++index) {
      const Scalar value =
          interpreter_->result_at(0, along_keys ? index : 0, along_keys ? 0 : index);
      include(bounds, {value, value});
    }
  }
  return bounds;
}

Bounds RegionBounds::scan_block_states(IntRange keys) const {
  const BlockMask& mask = *value_.routine.bindings.block_mask;
  const BlockStates states(mask, row_.batch, row_.head);
  const IntRange rows{queries_.lower / mask.query_block, queries_.upper / mask.query_block};
  const IntRange columns{keys.lower / mask.key_block, keys.upper / mask.key_block};
  IntRange range{kNoValues.lower.integer, kNoValues.upper.integer};
  for (int64_t row = rows.lower; row <= rows.upper; ++row) {
    for (int64_t column = columns.lower; column <= columns.upper; ++column) {
      const int64_t state = states.at(row, column);
      range = {std::min(range.lower, state), std::max(range.upper, state)};
    }
  }
  return bounds_of(range);
}

}  // namespace keel::attention::cpu
