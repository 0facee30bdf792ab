#include "attention/compiler/graph.h"

#include <algorithm>
#include <array>
#include <set>

namespace keel::attention {
namespace {

// In the order of Op.
// clang-format off
constexpr auto kOpNames = std::to_array<std::string_view>({
    "const", "score", "batch", "head", "query", "key", "distance", "block_state", "size",
    "lower", "upper", "element", "load", "cast", "select", "sum", "greatest",
    "neg", "abs", "add", "sub", "mul", "min", "max", "floor_div", "mod", "pow",
    "not", "and", "or", "xor", "shift_left", "shift_right", "inside",
    "less", "less_equal", "equal", "not_equal",
    "div", "fmod", "atan2",
    "floor", "ceil", "trunc", "round", "round_to_float16", "round_to_bfloat16",
    "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "erfc",
    "detach",
});
// clang-format on
static_assert(kOpNames.size() == static_cast<size_t>(Op::kDetach) + 1);

}  // namespace

std::string_view name_of(Op op) { return kOpNames.at(static_cast<size_t>(op)); }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::find(kOpNames.begin(), kOpNames.end(), name);
  if (found == kOpNames.end()) return std::nullopt;
  return static_cast<Op>(found - kOpNames.begin());
}

std::string_view name_of(Type type) {
  constexpr std::array kNames{"bool", "int", "float", "double"};
  return kNames.at(static_cast<size_t>(type));
}

std::vector<NodeId> Graph::reachable(std::span<const NodeId> roots) const {
  std::vector<bool> needed(nodes.size());
  for (const NodeId root : roots) needed[root] = true;

  std::vector<NodeId> found;
  for (auto id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    found.push_back(id);
    for (const NodeId operand : nodes[id].operands) needed[operand] = true;
  }
  std::reverse(found.begin(), found.end());
  return found;
}

std::vector<NodeId> Graph::loop_body(std::span<const NodeId> roots) const {
  std::set<NodeId> found;
  for (std::vector pending(roots.begin(), roots.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (!is_in_loop(id) || !found.insert(id).second) continue;
    pending.insert(pending.end(), nodes[id].operands.begin(), nodes[id].operands.end());
  }
  return {found.begin(), found.end()};
}

}  // namespace keel::attention
