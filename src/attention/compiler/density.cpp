#include "attention/compiler/density.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "attention/compiler/scalar.h"
#include "keel/attention.h"

namespace keel::attention {
namespace {

// The queries are one span of tiles in the middle of so many keys, in the first batch and head.
constexpr int64_t kKeys = 4096;

// One node of a program, with a value for each leaf from the caller.
class Formula {
 public:
  Formula(const Graph& graph, NodeId root)
      : graph_(graph), steps_(graph.reachable(std::array{root})), values_(root + 1) {}

  template <class Leaf>
  Scalar operator()(Leaf leaf) {
    for (const NodeId id : steps_) {
      const Node& node = graph_[id];
      std::array<Scalar, 3> operands;
      std::ranges::transform(node.operands, operands.begin(), [&](NodeId i) { return values_[i]; });
      if (!node.operands.empty()) {
        values_[id] = evaluate(node.op, node.type, std::span(operands).first(node.operands.size()));
      } else if (node.op == Op::kConst || node.op == Op::kBatch || node.op == Op::kHead) {
        values_[id] = Scalar::of_constant(node);
      } else {
        values_[id] = leaf(node);
      }
    }
    return values_.back();
  }

 private:
  const Graph& graph_;
  std::vector<NodeId> steps_;
  std::vector<Scalar> values_;
};

// An entry of Program::bounded at every index from -kKeys on.
std::vector<Scalar> tabulate(const Graph& graph, NodeId id) {
  Formula formula(graph, id);
  std::vector<Scalar> table;
  for (int64_t index = -kKeys; index < kKeys; ++index) {
    table.push_back(formula([&](const Node& leaf) {
      const auto partial = static_cast<int64_t>(BlockState::kPartial);
      return Scalar::of_int(leaf.op == Op::kBlockState ? partial : index);
    }));
  }
  return table;
}

Scalar bound_of(Op which, std::span<const Scalar> table, IntRange indices) {
  const auto [least, greatest] = std::ranges::minmax(
      table.subspan(kKeys + indices.lower, indices.upper - indices.lower + 1), {},
      [](const Scalar& value) { return static_cast<double>(value.integer) + value.real; });
  return which == Op::kLower ? least : greatest;
}

}  // namespace

std::optional<double> estimate_density(const Program& program, TileSize shape) {
  const Graph& graph = program.graph;
  const auto reads = [&](NodeId id) {
    return graph[id].op == Op::kLoad || graph[id].op == Op::kSize || is_loop(graph[id].op);
  };
  if (std::ranges::any_of(graph.reachable(std::array{program.keep}), reads)) return std::nullopt;

  std::vector<std::vector<Scalar>> tables;
  tables.reserve(program.bounded.size());
  for (const NodeId id : program.bounded) tables.push_back(tabulate(graph, id));
  Formula any_kept(graph, shape.period == 1 ? program.any_kept : program.periodic.any_kept);
  const auto is_visited = [&](IntRange queries, IntRange keys) {
    const IntRange distances{queries.lower - keys.upper, queries.upper - keys.lower};
    return any_kept([&](const Node& leaf) {
             const Axis axis = axis_of(graph.dependence[program.bounded[leaf.index]]);
             return bound_of(leaf.op, tables[leaf.index],
                             axis == Axis::kQuery ? queries
                             : axis == Axis::kKey ? keys
                                                  : distances);
           }).integer != 0;
  };

  const int64_t period = shape.period;
  const auto tile_at = [&](int64_t first, int64_t rows) {
    return IntRange{first, first + (rows - 1) * period};
  };
  const int64_t query_span = shape.queries * period;
  const int64_t key_span = shape.keys * period;
  const int64_t first_query = kKeys / 2 / query_span * query_span;
  int visited = 0;
  int tiles = 0;
  for (int64_t first_key = 0; first_key + key_span <= kKeys; first_key += key_span) {
    for (int64_t phases = 0; phases < period * period; ++phases, ++tiles) {
      visited += is_visited(tile_at(first_query + phases / period, shape.queries),
                            tile_at(first_key + phases % period, shape.keys));
    }
  }
  return static_cast<double>(visited) / tiles;
}

}  // namespace keel::attention
