#include "attention/cuda/render.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string_view>
#include <vector>

#include "jit/spelling.h"

namespace keel::attention::cuda {
namespace {

constexpr std::array kAxisNames{"kNone", "kQuery", "kKey", "kDistance"};
constexpr std::array kBlocksNames{"kNone", "kWholeTiles", "kAnySize"};

template <class Enum, size_t kCount>
const char* spell(const std::array<const char*, kCount>& names, Enum value) {
  return names.at(static_cast<size_t>(value));
}

// What a rendered function's argument `at` is.
enum class Site { kTableEntry, kRegion, kPair, kLonePair };

class Renderer {
 public:
  Renderer(const Program& program, const Layout& layout)
      : program_(program), graph_(program.graph), layout_(layout) {}

  // The statements of a function that computes `roots`.
  std::string statements(Site site, std::span<const NodeId> roots) const {
    std::string text;
    if (site == Site::kRegion) {
      for (const Table& table : layout_.bound_tables) {
        text += fmt::format("    const auto bounds{} = Table{}::bounds_over(at);\n", table.node,
                            table.word);
      }
    }
    for (const NodeId id : needed_by(site, roots)) {
      if (!graph_.is_in_loop(id)) text += statement(site, id);
    }
    return text + loop_body(site, roots);
  }

  std::string body(Site site, std::span<const NodeId> roots) const {
    return statements(site, roots) + fmt::format("    return {{v{}}};\n", fmt::join(roots, ", v"));
  }

  std::string body(Site site, NodeId root) const { return body(site, std::array{root}); }

  std::string definition(const Table& table) const {
    const std::string_view type =
        graph_[table.node].type == Type::kBool ? "int" : type_of(table.node);
    return fmt::format(
        "struct Table{word} : Table<{type}, Axis::{axis}, {per_batch}, {per_head}, {packed}, "
        "{word}, "
        "{period}> {{\n"
        "  KEEL_DEVICE static Value compute(const TableSite& at) {{\n{body}  }}\n}};\n\n",
        fmt::arg("word", table.word), fmt::arg("period", table.period), fmt::arg("type", type),
        fmt::arg("axis", spell(kAxisNames, table.axis)), fmt::arg("per_batch", table.per_batch),
        fmt::arg("per_head", table.per_head), fmt::arg("packed", table.is_packed),
        fmt::arg("body", body(Site::kTableEntry, table.node)));
  }

  std::string definition(size_t number, const TrainableLoad& load, const Table& sums) const {
    const bool is_direct = sums.axis == Axis::kMany;
    const char* sum = layout_.sums_exactly ? "ExactSum" : "float";
    const bool is_of_row = load.elements != 0;
    const std::string base =
        is_of_row   ? row_base(load)
        : is_direct ? "DirectLoad"
                    : fmt::format("SummedLoad<{}, Axis::{}, {}, {}>", sum,
                                  spell(kAxisNames, sums.axis), sums.is_packed, sums.word);
    return fmt::format(
        "struct Load{} : {} {{\n"
        "  template <class Pair>\n"
        "  KEEL_DEVICE static float slope(const Pair& at, float score) {{\n{}  }}\n{}"
        "  template <class Site>\n"
        "  KEEL_DEVICE static auto* element(const Site& at{}) {{\n{}"
        "    return op::Capture<{}, {}>{{at.program.words + {}}}.address({});\n  }}\n}};\n\n",
        number, base, body(Site::kPair, load.slope), is_of_row ? element_slope(load) : "",
        is_of_row ? ", int i" : "",
        statements(is_direct ? Site::kPair : Site::kTableEntry, load.indices), sum,
        load.indices.size(), layout_.gradient_words.at(load.gradient), indices(load.indices));
  }

  std::vector<NodeId> row_loads(std::span<const NodeId> roots) const {
    std::vector<NodeId> loads = graph_.reachable(roots);
    std::erase_if(loads, [&](NodeId id) { return !is_row_load(id); });
    return loads;
  }

  std::string plain_row_tests(std::span<const NodeId> loads) const {
    std::string text;
    for (const NodeId id : loads)
      text += fmt::format(" && {}.has_plain_rows(end)", capture(graph_[id].index));
    return text;
  }

  std::string prefetches(std::span<const NodeId> loads) const {
    std::string text;
    for (const NodeId id : loads) {
      const Node& node = graph_[id];
      text += fmt::format("    {{\n{}    prefetch({}.address({}));\n    }}\n",
                          statements(Site::kLonePair, node.operands), capture(node.index),
                          indices(node.operands));
    }
    return text;
  }

 private:
  // Whether it reads along a row of its own for each query, like bias[q, k].
  bool is_row_load(NodeId id) const {
    const Node& node = graph_[id];
    const auto on_key = [&](NodeId index) {
      return (graph_.dependence[index] & (kOnKey | kOnDistance)) != 0;
    };
    return node.op == Op::kLoad &&
           (graph_.dependence[id] & (kOnQuery | kOnScore | kOnElement)) == kOnQuery &&
           graph_[node.operands.back()].op == Op::kKey &&
           std::ranges::count_if(node.operands, on_key) == 1;
  }

  // A row's terms are summed within a warp only where its lanes share a query or a key.
  static std::string row_base(const TrainableLoad& load) {
    const Axis axis = load.axis() == Axis::kNone ? Axis::kKey : load.axis();
    const bool is_shared = axis == Axis::kQuery || axis == Axis::kKey;
    return fmt::format("RowLoad<Axis::{}, {}>", is_shared ? spell(kAxisNames, axis) : "kMany",
                       load.elements);
  }

  std::string element_slope(const TrainableLoad& load) const {
    return fmt::format(
        "  template <class Pair>\n"
        "  KEEL_DEVICE static float element_slope(const Pair& at, float score, int i) {{\n{}  }}\n",
        body(Site::kPair, load.element_slope));
  }

  std::string statement(Site site, NodeId id) const {
    if (is_loop(graph_[id].op) && table_to_read(site, id) == nullptr) return loop(site, id);
    return fmt::format("    const {} v{} = {};\n", type_of(id), id, expression(site, id));
  }

  // What `roots` need for element `i` of their row.
  std::string loop_body(Site site, std::span<const NodeId> roots) const {
    std::string text;
    for (const NodeId id : graph_.loop_body(roots)) text += statement(site, id);
    return text;
  }

  std::string loop(Site site, NodeId id) const {
    const Node& node = graph_[id];
    return fmt::format(
        "    {type} v{id} = 0;\n"
        "#pragma unroll 4\n"
        "    for (int i = 0; i < {length}; ++i) {{\n{body}"
        "    v{id} = i == 0 ? v{term} : op::{step}(v{id}, {type}(v{term}));\n"
        "    }}\n",
        fmt::arg("type", type_of(id)), fmt::arg("id", id), fmt::arg("term", node.operands[1]),
        fmt::arg("length", graph_[node.operands[0]].integer),
        fmt::arg("step", name_of(step_of(node.op))),
        fmt::arg("body", loop_body(site, std::array{node.operands[1]})));
  }

  const Table* table_to_read(Site site, NodeId id) const {
    if (site != Site::kPair) return nullptr;
    const auto found = std::ranges::find(layout_.value_tables, id, &Table::node);
    return found == layout_.value_tables.end() ? nullptr : &*found;
  }

  std::vector<NodeId> needed_by(Site site, std::span<const NodeId> roots) const {
    std::vector<bool> needed(graph_.nodes.size());
    for (const NodeId root : roots) needed[root] = true;
    std::vector<NodeId> ids;
    for (auto id = static_cast<NodeId>(needed.size()) - 1; id >= 0; --id) {
      if (!needed[id]) continue;
      ids.push_back(id);
      if (table_to_read(site, id) != nullptr) continue;
      for (const NodeId operand : graph_[id].operands) needed[operand] = true;
    }
    std::ranges::reverse(ids);
    return ids;
  }

  std::string_view type_of(NodeId id) const {
    if (graph_[id].type == Type::kInt) return is_wide(program_, id) ? "i64" : "int";
    return name_of(graph_[id].type);
  }

  std::string expression(Site site, NodeId id) const {
    if (const Table* table = table_to_read(site, id)) {
      return fmt::format("at.template read<Table{}>()", table->word);
    }
    const Node& node = graph_[id];
    switch (node.op) {
      case Op::kConst:
        return constant(id);
      case Op::kScore:
        return "score";
      case Op::kElement:
        return "i";
      case Op::kQuery:
      case Op::kKey:
      case Op::kDistance:
        if (site == Site::kTableEntry) return "at.index";
        [[fallthrough]];
      case Op::kBatch:
      case Op::kHead:
        return fmt::format("at.{}", name_of(node.op));
      case Op::kBlockState:
        return "at.block_state()";
      case Op::kLower:
      case Op::kUpper:
        return fmt::format("{}.{}", range_of(program_.bounded.at(node.index)), name_of(node.op));
      case Op::kSize:
        return fmt::format("{}.size({})", capture(node.index), node.dim);
      case Op::kLoad:
        if (is_row_load(id)) {
          return fmt::format("{}({}.load_by_key(at, {}))", type_of(id), capture(node.index),
                             indices(std::span(node.operands).first(node.operands.size() - 1)));
        }
        return fmt::format("{}({}.load({}))", type_of(id), capture(node.index),
                           indices(node.operands));
      case Op::kCast:
        return node.type == Type::kInt && is_real(graph_[node.operands[0]].type)
                   ? fmt::format("op::truncate(v{})", node.operands[0])
                   : fmt::format("{}(v{})", type_of(id), node.operands[0]);
      default:
        return fmt::format("op::{}({})", function(id), operands(id));
    }
  }

  std::string constant(NodeId id) const {
    const Node& node = graph_[id];
    if (node.type == Type::kFloat) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(node.real));
      return fmt::format("__uint_as_float({:#x}U)", bits);
    }
    if (node.type == Type::kDouble) {
      return fmt::format("__longlong_as_double(i64({:#x}ULL))", std::bit_cast<uint64_t>(node.real));
    }
    return fmt::format("{}({:#x}ULL)", type_of(id), static_cast<uint64_t>(node.integer));
  }

  std::string range_of(NodeId id) const {
    return std::ranges::count(layout_.bound_tables, id, &Table::node) != 0
               ? fmt::format("bounds{}", id)
               : fmt::format("at.{}", name_of(graph_[id].op));
  }

  std::string capture(int index) const {
    const CaptureType& type = program_.signature.captures.at(index);
    return fmt::format("op::Capture<{}, {}>{{at.program.words + {}}}", jit::device_type(type.dtype),
                       type.rank, layout_.capture_words.at(index));
  }

  std::string function(NodeId id) const {
    const Node& node = graph_[id];
    const bool on_score = (graph_.dependence[id] & kOnScore) != 0;
    std::string name(name_of(node.op));
    switch (node.op) {
      case Op::kNot:
      case Op::kAnd:
      case Op::kOr:
      case Op::kXor:
        return "bit_" + name;
      case Op::kMul:
        return is_real(node.type) && !on_score ? "unfused_mul" : name;
      case Op::kDiv:
      case Op::kSqrt:
      case Op::kSin:
      case Op::kCos:
        return node.type == Type::kFloat && on_score ? "quick::" + name : name;
      default:
        return name;
    }
  }

  std::string indices(std::span<const NodeId> nodes) const {
    std::vector<std::string> texts;
    for (const NodeId index : nodes) {
      const bool simple = !is_wide(program_, index) && program_.ranges[index].lower >= 0;
      texts.push_back(fmt::format("{}(v{})", simple ? "u32" : "i64", index));
    }
    return fmt::to_string(fmt::join(texts, ", "));
  }

  // An operation runs in 64 bits if its result or any operand needs them.
  std::string operands(NodeId id) const {
    const auto wide = [&](NodeId node) { return is_wide(program_, node); };
    const bool widen = wide(id) || std::ranges::any_of(graph_[id].operands, wide);
    std::vector<std::string> texts;
    for (const NodeId operand : graph_[id].operands) {
      const bool cast = widen && graph_[operand].type == Type::kInt;
      texts.push_back(cast ? fmt::format("i64(v{})", operand) : fmt::format("v{}", operand));
    }
    return fmt::to_string(fmt::join(texts, ", "));
  }

  const Program& program_;
  const Graph& graph_;
  const Layout& layout_;
};

std::string names_of(const std::vector<Table>& tables) {
  std::vector<std::string> names;
  names.reserve(tables.size());
  for (const Table& table : tables) names.push_back(fmt::format("Table{}", table.word));
  return fmt::to_string(fmt::join(names, ", "));
}

constexpr std::string_view kTemplate = R"({tables}struct Rendered {{
  static constexpr bool kUnmodified = {unmodified};
  static constexpr bool kConstantSlope = {constant_slope};
  static constexpr Blocks kBlocks = Blocks::{blocks};
  static constexpr bool kPacked = {packed};
  static constexpr bool kPaged = {paged};
  static constexpr bool kMasksByHead = {masks_by_head};
  static constexpr bool kScoreReadsRows = {score_reads_rows};
  static constexpr bool kMaskReadsRows = {mask_reads_rows};
  static constexpr int kPeriod = {period};
  static constexpr bool kTrainsOnScores = {trains_on_scores};
  using TrainedLoads = TableList<{trained_loads}>;
  using ValueTables = TableList<{value_tables}>;
  using BoundTables = TableList<{bound_tables}>;

  template <class Pair>
  KEEL_DEVICE static float score(const Pair& at, float score) {{
{score}  }}

  template <class Pair>
  KEEL_DEVICE static float slope(const Pair& at, float score) {{
{slope}  }}

  template <class Pair>
  KEEL_DEVICE static bool keep(const Pair& at) {{
{keep}  }}

  KEEL_DEVICE static void prefetch_rows(const LonePair& at) {{
{prefetches}  }}

  KEEL_DEVICE static bool has_plain_rows(const LonePair& at, int end) {{
    return true{plain_row_tests};
  }}

  KEEL_DEVICE static Coverage cover(const Region& at) {{
{cover}  }}

  KEEL_DEVICE static bool may_keep(const Region& at) {{
{may_keep}  }}
{culprit}}};
)";

constexpr std::string_view kCulpritTemplate = R"(
  KEEL_DEVICE static Culprit culprit(const LonePair& at) {{
{}  }}
)";

}  // namespace

std::string render(const Program& program, const Layout& layout, const Variant& variant) {
  const Renderer renderer(program, layout);
  std::string tables;
  for (const Table& table : layout.bound_tables) tables += renderer.definition(table);
  for (const Table& table : layout.value_tables) tables += renderer.definition(table);
  const bool constant_slope = program.graph[program.slope].op == Op::kConst;
  bool trains_on_scores = false;
  std::vector<std::string> loads;
  for (const TrainableLoad& load : program.trainable_loads) {
    tables += renderer.definition(loads.size(), load, layout.sum_tables.at(loads.size()));
    loads.push_back(fmt::format("Load{}", loads.size()));
    const Dependence dependence =
        program.graph.dependence[load.slope] | program.graph.dependence[load.element_slope];
    trains_on_scores |= !constant_slope || (dependence & kOnScore) != 0;
  }
  const std::array tile_tests =
      variant.period == 1 ? std::array{program.any_kept, program.all_kept}
                          : std::array{program.periodic.any_kept, program.periodic.all_kept};
  const auto [index, size] = program.culprit;
  const std::string culprit =
      variant.pass == Pass::kAudit
          ? fmt::format(kCulpritTemplate, renderer.body(Site::kPair, std::array{index, size}))
          : "";
  const std::vector score_rows = renderer.row_loads(std::array{program.score});
  const std::vector mask_rows = renderer.row_loads(std::array{program.keep});
  const std::vector rows = renderer.row_loads(std::array{program.score, program.keep});
  return fmt::format(
      kTemplate, fmt::arg("culprit", culprit), fmt::arg("score_reads_rows", !score_rows.empty()),
      fmt::arg("mask_reads_rows", !mask_rows.empty()),
      fmt::arg("prefetches", renderer.prefetches(rows)),
      fmt::arg("plain_row_tests", renderer.plain_row_tests(rows)), fmt::arg("tables", tables),
      fmt::arg("trains_on_scores", trains_on_scores),
      fmt::arg("trained_loads", fmt::join(loads, ", ")), fmt::arg("unmodified", variant.unmodified),
      fmt::arg("packed", variant.packed), fmt::arg("paged", variant.paged),
      fmt::arg("masks_by_head", masks_by(program, kOnHead)), fmt::arg("period", variant.period),
      fmt::arg("constant_slope", constant_slope),
      fmt::arg("blocks", spell(kBlocksNames, variant.blocks)),
      fmt::arg("value_tables", names_of(layout.value_tables)),
      fmt::arg("bound_tables", names_of(layout.bound_tables)),
      fmt::arg("score", renderer.body(Site::kPair, program.score)),
      fmt::arg("slope", renderer.body(Site::kPair, program.slope)),
      fmt::arg("keep", renderer.body(Site::kPair, program.keep)),
      fmt::arg("cover", renderer.body(Site::kRegion, tile_tests)),
      fmt::arg("may_keep", renderer.body(Site::kRegion, program.any_kept)));
}

}  // namespace keel::attention::cuda
