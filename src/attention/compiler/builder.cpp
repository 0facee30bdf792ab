#include "attention/compiler/builder.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "attention/compiler/int_range.h"

namespace keel::attention {
namespace {

Dependence own_dependence(Op op) {
  switch (op) {
    case Op::kScore:
      return kOnScore;
    case Op::kBatch:
      return kOnBatch;
    case Op::kHead:
      return kOnHead;
    case Op::kQuery:
      return kOnQuery;
    case Op::kKey:
      return kOnKey;
    case Op::kDistance:
      return kOnDistance;
    case Op::kBlockState:
      return kOnBlockState;
    case Op::kLower:
    case Op::kUpper:
      return kOnTile;
    case Op::kElement:
      return kOnElement;
    default:
      return 0;
  }
}

// The position of `id` in `ids`, where it is appended if it is new.
int position_in(std::vector<NodeId>& ids, NodeId id) {
  const auto position = std::find(ids.begin(), ids.end(), id) - ids.begin();
  if (position == std::ssize(ids)) ids.push_back(id);
  return static_cast<int>(position);
}

}  // namespace

std::vector<Expr> Expr::operands() const {
  std::vector<Expr> operands;
  for (const NodeId id : node().operands) operands.emplace_back(*builder_, id);
  return operands;
}

bool Expr::is(double value) const {
  if (!is_constant()) return false;
  return value == (is_real(type()) ? node().real : static_cast<double>(node().integer));
}

Node node_for(Op op, std::initializer_list<Expr> operands) {
  Node node{.op = op, .type = is_comparison(op) ? Type::kBool : std::rbegin(operands)->type()};
  for (const Expr& operand : operands) node.operands.push_back(operand.id());
  return node;
}

Expr Builder::add(const Node& node) {
  std::vector<Scalar> constants;
  std::vector<IntRange> ranges;
  for (const NodeId id : node.operands) {
    const Node& operand = entries_[id].node;
    if (operand.op == Op::kConst) constants.push_back(Scalar::of_constant(operand));
    ranges.push_back(entries_[id].range);
  }
  const bool may_fault = node.op == Op::kLoad || node.op == Op::kInside;
  if (!may_fault && !constants.empty() && constants.size() == node.operands.size()) {
    return constant(evaluate(node.op, node.type, constants));
  }
  const IntRange range = infer_range(node, ranges, signature_);
  if (range.lower == range.upper) return constant({.type = node.type, .integer = range.lower});
  return intern(node, range);
}

Expr Builder::constant(const Scalar& value) {
  const Node node{.type = value.type, .integer = value.integer, .real = value.real};
  return intern(node, infer_range(node, {}, signature_));
}

Expr Builder::bound(Op op, Expr value) {
  return intern({.op = op, .type = value.type(), .index = position_in(bounded_, value.id())},
                value.range());
}

Expr Builder::intern(const Node& node, IntRange range) {
  const auto [found, is_new] =
      ids_.try_emplace(Key{node.op, node.type, node.operands, node.integer,
                           std::bit_cast<uint64_t>(node.real), node.index, node.dim},
                       static_cast<NodeId>(entries_.size()));
  if (is_new) {
    Dependence dependence = own_dependence(node.op);
    bool is_active = node.op == Op::kScore || is_trainable_load(node);
    for (const NodeId id : node.operands) {
      dependence |= entries_[id].dependence;
      is_active = is_active || entries_[id].is_active;
    }
    if (is_loop(node.op)) dependence &= ~kOnElement;
    entries_.push_back({node, dependence, range, is_active});
  }
  return {*this, found->second};
}

Graph Builder::graph() const {
  Graph graph;
  for (const Entry& entry : entries_) {
    graph.nodes.push_back(entry.node);
    graph.dependence.push_back(entry.dependence);
  }
  return graph;
}

std::vector<Expr> Builder::reachable(std::initializer_list<Expr> roots) {
  std::vector<NodeId> ids;
  for (const Expr& root : roots) ids.push_back(root.id());
  std::vector<Expr> found;
  for (const NodeId id : graph().reachable(ids)) found.emplace_back(*this, id);
  return found;
}

Program Builder::finish(const Roots& roots) const {
  const Graph whole = graph();
  std::vector<NodeId> needed{roots.keep.id(),
                             roots.score.id(),
                             roots.slope.id(),
                             roots.any_kept.id(),
                             roots.all_kept.id(),
                             roots.periodic.any_kept.id(),
                             roots.periodic.all_kept.id(),
                             roots.culprit.value.id(),
                             roots.culprit.size.id()};
  for (const auto& [load, slope, elements, element_slope] : roots.trainable_loads) {
    needed.insert(needed.end(), {slope.id(), element_slope.id()});
    needed.insert(needed.end(), load.node().operands.begin(), load.node().operands.end());
  }
  for (const auto& [value, size] : roots.hazards)
    needed.insert(needed.end(), {value.id(), size.id()});
  for (const NodeId id : whole.reachable(needed)) {
    if (is_bound(whole[id].op)) needed.push_back(bounded_[whole[id].index]);
  }

  Program program;
  program.signature = signature_;
  std::vector<NodeId> renamed(entries_.size());
  for (const NodeId id : whole.reachable(needed)) {
    Node node = whole[id];
    for (NodeId& operand : node.operands) operand = renamed[operand];
    if (is_bound(node.op)) node.index = position_in(program.bounded, renamed[bounded_[node.index]]);
    renamed[id] = static_cast<NodeId>(program.graph.nodes.size());
    program.graph.nodes.push_back(std::move(node));
    program.graph.dependence.push_back(entries_[id].dependence);
    program.ranges.push_back(entries_[id].range);
  }
  program.keep = renamed[roots.keep.id()];
  program.score = renamed[roots.score.id()];
  program.slope = renamed[roots.slope.id()];
  program.any_kept = renamed[roots.any_kept.id()];
  program.all_kept = renamed[roots.all_kept.id()];
  program.periodic = {.period = roots.period,
                      .any_kept = renamed[roots.periodic.any_kept.id()],
                      .all_kept = renamed[roots.periodic.all_kept.id()]};
  program.culprit = {renamed[roots.culprit.value.id()], renamed[roots.culprit.size.id()]};
  for (const auto& [value, size] : roots.hazards) {
    program.hazards.push_back({renamed[value.id()], renamed[size.id()]});
  }
  for (const auto& [load, slope, elements, element_slope] : roots.trainable_loads) {
    const int capture = load.node().index;
    const auto earlier = std::span(signature_.captures).first(capture);
    std::vector<NodeId> indices = load.node().operands;
    for (NodeId& index : indices) index = renamed[index];
    program.trainable_loads.push_back(
        {.capture = capture,
         .gradient = static_cast<int>(std::ranges::count(earlier, true, &CaptureType::trainable)),
         .slope = renamed[slope.id()],
         .indices = std::move(indices),
         .dependence = load.dependence(),
         .elements = elements,
         .element_slope = renamed[element_slope.id()]});
  }
  return program;
}

}  // namespace keel::attention
