// Programs as formulas, for people to read.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <string>
#include <vector>

#include "attention/compiler/program.h"

namespace keel::attention {
namespace {

// A longer subexpression gets a line of its own.
constexpr size_t kLongestInline = 72;

// Empty for an operation that prints as a call.
std::string_view infix_of(Op op) {
  switch (op) {
    case Op::kAdd:
      return "+";
    case Op::kSub:
      return "-";
    case Op::kMul:
      return "*";
    case Op::kDiv:
      return "/";
    case Op::kFloorDiv:
      return "//";
    case Op::kMod:
      return "%";
    case Op::kPow:
      return "**";
    case Op::kAnd:
      return "&";
    case Op::kOr:
      return "|";
    case Op::kXor:
      return "^";
    case Op::kShiftLeft:
      return "<<";
    case Op::kShiftRight:
      return ">>";
    case Op::kLess:
      return "<";
    case Op::kLessEqual:
      return "<=";
    case Op::kEqual:
      return "==";
    case Op::kNotEqual:
      return "!=";
    default:
      return "";
  }
}

struct Formula {
  std::string text;
  bool is_compound = false;

  std::string as_operand() const { return is_compound ? "(" + text + ")" : text; }
};

Formula leaf_formula(const Node& node) {
  switch (node.op) {
    case Op::kConst:
      if (node.type == Type::kFloat) return {fmt::to_string(static_cast<float>(node.real))};
      if (node.type == Type::kDouble) return {fmt::to_string(node.real)};
      if (node.type == Type::kBool) return {fmt::to_string(node.integer != 0)};
      return {fmt::to_string(node.integer)};
    case Op::kScore:
      return {"s"};
    case Op::kBatch:
      return {"b"};
    case Op::kHead:
      return {"h"};
    case Op::kQuery:
      return {"q"};
    case Op::kKey:
      return {"k"};
    case Op::kDistance:
      return {"q - k", true};
    case Op::kElement:
      return {"i"};
    case Op::kSize:
      return {fmt::format("capture{}.size({})", node.index, node.dim)};
    case Op::kLoad:
      return {fmt::format("capture{}", node.index)};
    default:
      return {std::string(name_of(node.op))};
  }
}

Formula formula_of(const Graph& graph, const Node& node, const std::vector<Formula>& formulas) {
  if (node.operands.empty()) return leaf_formula(node);
  const Formula& first = formulas[node.operands.front()];
  const Formula& last = formulas[node.operands.back()];
  if (const std::string_view infix = infix_of(node.op); !infix.empty()) {
    return {fmt::format("{} {} {}", first.as_operand(), infix, last.as_operand()), true};
  }
  std::vector<std::string_view> texts;
  texts.reserve(node.operands.size());
  for (const NodeId id : node.operands) texts.emplace_back(formulas[id].text);
  const std::string arguments = fmt::to_string(fmt::join(texts, ", "));
  switch (node.op) {
    case Op::kNeg:
      return {"-" + first.as_operand(), true};
    case Op::kNot:
      return {"~" + first.as_operand(), true};
    case Op::kLoad:
      return {fmt::format("capture{}[{}]", node.index, arguments)};
    case Op::kCast:
      return {fmt::format("{}({})", name_of(node.type), arguments)};
    case Op::kSum:
    case Op::kGreatest:
      return {fmt::format("{}({} for i < {})", name_of(node.op), last.text,
                          graph[node.operands[0]].integer)};
    case Op::kSelect:
      return {fmt::format("where({})", arguments)};
    default:
      return {fmt::format("{}({})", name_of(node.op), arguments)};
  }
}

}  // namespace

std::string to_string(const Program& program) {
  const Graph& graph = program.graph;
  const std::array roots{program.score, program.slope, program.keep};
  const std::vector<NodeId> order = graph.reachable(roots);

  std::vector<int> uses(graph.nodes.size());
  for (const NodeId root : roots) ++uses[root];
  for (const NodeId id : order) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }

  std::string lines;
  int names = 0;
  std::vector<Formula> formulas(graph.nodes.size());
  for (const NodeId id : order) {
    Formula& formula = formulas[id] = formula_of(graph, graph[id], formulas);
    const bool is_shared = uses[id] > 1 && !graph[id].operands.empty();
    if (is_shared || formula.text.size() > kLongestInline) {
      const std::string name = fmt::format("t{}", names++);
      lines += fmt::format("{} = {}\n", name, formula.text);
      formula = {name};
    }
  }
  return fmt::format("{}score = {}\nslope = {}\nkeep = {}", lines, formulas[program.score].text,
                     formulas[program.slope].text, formulas[program.keep].text);
}

}  // namespace keel::attention
