#include "attention/cuda/layout.h"

#include <array>
#include <cstdint>
#include <utility>

namespace keel::attention::cuda {
namespace {

// A value is read from a table when computing it takes more instructions than this. Reading takes
// one, but competes with the tensor cores for shared memory.
constexpr int kMostInlineCost = 3;

int cost_of(const Node& node) {
  switch (node.op) {
    case Op::kLoad:
      return kMostInlineCost + 1;
      // clang-format off
    case Op::kCast: case Op::kSelect: case Op::kNeg: case Op::kAbs: case Op::kAdd: case Op::kSub:
    case Op::kMul: case Op::kMin: case Op::kMax: case Op::kNot: case Op::kAnd: case Op::kOr:
    case Op::kXor: case Op::kShiftLeft: case Op::kShiftRight: case Op::kLess: case Op::kLessEqual:
    case Op::kEqual: case Op::kNotEqual:
      // clang-format on
      return 1;
    default:
      return node.operands.empty() ? 0 : kMostInlineCost + 1;
  }
}

bool worth_a_table(const Graph& graph, NodeId root) {
  int cost = 0;
  for (const NodeId id : graph.reachable(std::array{root})) cost += cost_of(graph[id]);
  return cost > kMostInlineCost;
}

Table table_of(const Program& program, NodeId id, int word) {
  const Dependence dependence = program.graph.dependence[id];
  return {.node = id,
          .axis = axis_of(dependence),
          .per_batch = (dependence & kOnBatch) != 0,
          .per_head = (dependence & kOnHead) != 0,
          .value_bytes = is_wide(program, id) || program.graph[id].type == Type::kDouble ? 8 : 4,
          .word = word};
}

}  // namespace

bool is_wide(const Program& program, NodeId id) {
  return program.graph[id].type == Type::kInt &&
         !(std::in_range<int32_t>(program.ranges[id].lower) &&
           std::in_range<int32_t>(program.ranges[id].upper));
}

Layout lay_out_essentials(const Program& program) {
  Layout layout;
  for (const CaptureType& capture : program.signature.captures) {
    layout.capture_words.push_back(layout.words);
    layout.words += 1 + 2 * capture.rank;
  }
  for (const CaptureType& capture : program.signature.captures) {
    if (!capture.trainable) continue;
    layout.gradient_words.push_back(layout.words);
    layout.words += 1 + 2 * capture.rank;
  }
  for (const TrainableLoad& load : program.trainable_loads) {
    // What all pairs share is summed for each key first, which spreads the additions.
    const Axis shared = load.axis() == Axis::kNone ? Axis::kKey : load.axis();
    // A table has no room for whole rows.
    const Axis axis = load.elements == 0 ? shared : Axis::kMany;
    layout.sum_tables.push_back({.axis = axis,
                                 .per_batch = true,
                                 .per_head = true,
                                 .word = axis == Axis::kMany ? 0 : layout.words++});
  }
  for (const NodeId id : program.bounded) {
    const Op op = program.graph[id].op;
    if (op != Op::kQuery && op != Op::kKey && op != Op::kBlockState) {
      layout.bound_tables.push_back(table_of(program, id, layout.words++));
    }
  }
  return layout;
}

Layout lay_out_for_tiles(const Program& program, int most_window_bytes, bool is_paged) {
  const Graph& graph = program.graph;
  Layout layout = lay_out_essentials(program);
  int window_bytes = 0;

  // Walking from the results towards the leaves meets the largest subexpressions first.
  std::vector<bool> needed(graph.nodes.size());
  for (const NodeId root : {program.score, program.slope, program.keep}) needed[root] = true;
  for (const TrainableLoad& load : program.trainable_loads) {
    needed[load.slope] = needed[load.element_slope] = true;
  }
  for (auto id = static_cast<NodeId>(graph.nodes.size()) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    if (axis_of(graph.dependence[id]) != Axis::kMany && worth_a_table(graph, id)) {
      const Table table = table_of(program, id, layout.words);
      const int bytes = window_length(table.axis) * table.value_bytes;
      const bool spans_keys = table.axis == Axis::kKey || table.axis == Axis::kDistance;
      const bool is_too_large = is_paged && table.per_batch && spans_keys;
      if (!is_too_large && window_bytes + bytes <= most_window_bytes &&
          layout.words < kProgramWords) {
        layout.value_tables.push_back(table);
        window_bytes += bytes;
        ++layout.words;
        continue;
      }
    }
    for (const NodeId operand : graph[id].operands) needed[operand] = true;
  }
  return layout;
}

}  // namespace keel::attention::cuda
