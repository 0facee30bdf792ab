#include "attention/compiler/parse.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <utility>

#include "attention/compiler/scalar.h"
#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention {
namespace {

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  size_t start = text.find_first_not_of(separators);
  while (start != std::string_view::npos) {
    const size_t end = text.find_first_of(separators, start);
    parts.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return parts;
}

template <typename T>
T parse_number(std::string_view word, std::string_view what) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  require(error == std::errc{} && end == word.data() + word.size(), "expected {}, got '{}'", what,
          word);
  return value;
}

Type parse_type(std::string_view word) {
  for (const Type type : {Type::kBool, Type::kInt, Type::kFloat, Type::kDouble}) {
    if (name_of(type) == word) return type;
  }
  throw std::invalid_argument(
      fmt::format("the type must be bool, int, float or double, got '{}'", word));
}

bool can_give(Op op, Type type) {
  if (op == Op::kConst || is_among(op, Op::kLoad, Op::kSelect)) return true;
  if (is_among(op, Op::kSum, Op::kPow)) return type != Type::kBool;
  if (is_among(op, Op::kNot, Op::kXor)) return !is_real(type);
  if (is_comparison(op)) return type == Type::kBool;
  if (op == Op::kScore || is_among(op, Op::kRoundToFloat16, Op::kRoundToBFloat16)) {
    return type == Type::kFloat;
  }
  return op >= Op::kDiv ? is_real(type) : type == Type::kInt;
}

// For any operation but a leaf or a load.
size_t arity(Op op) {
  if (op == Op::kSelect) return 3;
  const bool unary =
      op == Op::kCast || op == Op::kNeg || op == Op::kAbs || op == Op::kNot || op >= Op::kFloor;
  return unary ? 1 : 2;
}

class Parser {
 public:
  using Words = std::span<const std::string_view>;

  explicit Parser(std::span<const CaptureType> captures) : captures_(captures) {}

  void read_node(Words words) {
    require(words.size() >= 2, "expected an operation and a type");
    require(words[0] != "return", "'return' must be the last line");
    const std::optional<Op> op = op_named(words[0]);
    require(op && !is_among(*op, Op::kDistance, Op::kBlockState) && !is_bound(*op),
            "there is no operation '{}'", words[0]);
    Node node{.op = op.value_or(Op::kConst), .type = parse_type(words[1])};
    require(can_give(node.op, node.type), "'{}' cannot have type {}", words[0], words[1]);
    read_arguments(node, words.subspan(2));

    reads_score_.push_back(node.op == Op::kScore ||
                           std::any_of(node.operands.begin(), node.operands.end(),
                                       [&](NodeId id) { return reads_score_[id]; }));
    rows_.push_back(row_of(node));
    nodes_.push_back(std::move(node));
  }

  Source read_return(Words words) {
    require(words.size() == 3 && words[0] == "return", "the last line must be 'return SCORE MASK'");
    const NodeId score = read_operand(words[1], Type::kFloat);
    const NodeId mask = read_operand(words[2], Type::kBool);
    require(!reads_score_[mask], "the mask must not depend on the score");
    require(rows_[score] == 0 && rows_[mask] == 0, "a result must not be an element of a row");
    return {.nodes = std::move(nodes_), .score = score, .mask = mask};
  }

 private:
  void read_arguments(Node& node, Words words) const {
    if (node.op == Op::kConst) {
      read_constant(node, words);
    } else if (node.op == Op::kSize) {
      read_size(node, words);
    } else if (node.op == Op::kElement) {
      require_count(node, words, 1);
      node.integer = parse_number<int>(words[0], "a length");
      require(node.integer >= 2, "a row must have at least 2 elements, got {}", node.integer);
    } else if (is_loop(node.op)) {
      require_count(node, words, 2);
      node.operands = {read_id(words[0]), read_operand(words[1], node.type)};
      require(nodes_[node.operands[0]].op == Op::kElement, "node {} must be an element", words[0]);
    } else if (node.op == Op::kLoad) {
      read_load(node, words);
    } else if (is_among(node.op, Op::kScore, Op::kKey)) {
      require_count(node, words, 0);
    } else {
      read_operands(node, words);
    }
  }

  int64_t row_of(const Node& node) const {
    int64_t row = node.op == Op::kElement ? node.integer : 0;
    for (const NodeId id : node.operands) {
      if (rows_[id] == 0) continue;
      require(row == 0 || row == rows_[id], "rows must have one length, got {} and {}", row,
              rows_[id]);
      row = rows_[id];
    }
    return is_loop(node.op) ? 0 : row;
  }

  static void require_count(const Node& node, Words words, size_t count) {
    require(words.size() == count, "'{}' takes {} argument{}, got {}", name_of(node.op), count,
            count == 1 ? "" : "s", words.size());
  }

  static void read_constant(Node& node, Words words) {
    require_count(node, words, 1);
    if (is_real(node.type)) {
      // A float is rounded twice, as PyTorch rounds a Python float.
      node.real = Scalar::of_real(node.type, parse_number<double>(words[0], "a float")).real;
      return;
    }
    node.integer = parse_number<int64_t>(words[0], "a 64-bit integer");
    require(node.type == Type::kInt || node.integer == 0 || node.integer == 1,
            "a bool must be 0 or 1, got {}", node.integer);
  }

  void read_size(Node& node, Words words) const {
    require_count(node, words, 2);
    node.index = read_capture(words[0]);
    node.dim = parse_number<int>(words[1], "a dimension");
    const int rank = captures_[node.index].rank;
    require(node.dim >= 0 && node.dim < rank, "capture {} has {} dimensions, got dimension {}",
            node.index, rank, node.dim);
  }

  void read_load(Node& node, Words words) const {
    require(!words.empty(), "'load' needs a capture's number");
    node.index = read_capture(words[0]);
    const auto [dtype, rank, trainable] = captures_[node.index];
    require(node.type == type_of(dtype), "capture {} is {}, so a load must have type {}, got {}",
            node.index, name_of(dtype), name_of(type_of(dtype)), name_of(node.type));
    const Words indices = words.subspan(1);
    require(std::ssize(indices) == rank, "capture {} has {} dimensions, got {} indices", node.index,
            rank, indices.size());
    for (const std::string_view word : indices) {
      node.operands.push_back(read_operand(word, Type::kInt));
    }
  }

  void read_operands(Node& node, Words words) const {
    require_count(node, words, arity(node.op));
    Type shared = node.type;
    if (node.op == Op::kCast || is_comparison(node.op)) shared = nodes_[read_id(words[0])].type;
    require(!is_comparison(node.op) || shared != Type::kBool,
            "'{}' compares ints or floats, got a bool", name_of(node.op));
    for (const std::string_view word : words) {
      const bool is_condition = node.op == Op::kSelect && node.operands.empty();
      node.operands.push_back(read_operand(word, is_condition ? Type::kBool : shared));
    }
  }

  int read_capture(std::string_view word) const {
    const int index = parse_number<int>(word, "a capture's number");
    require(index >= 0 && index < std::ssize(captures_), "there are {} captures, got capture {}",
            captures_.size(), index);
    return index;
  }

  NodeId read_id(std::string_view word) const {
    const auto id = parse_number<NodeId>(word, "a node's number");
    require(id >= 0 && id < std::ssize(nodes_), "node {} is not defined yet", id);
    return id;
  }

  NodeId read_operand(std::string_view word, Type type) const {
    const NodeId id = read_id(word);
    require(nodes_[id].type == type, "node {} must have type {}, got {}", id, name_of(type),
            name_of(nodes_[id].type));
    return id;
  }

  std::span<const CaptureType> captures_;
  std::vector<Node> nodes_;
  std::vector<bool> reads_score_;
  std::vector<int64_t> rows_;  // The length of the row that a node is an element of, or 0.
};

}  // namespace

Type type_of(DType dtype) {
  if (dtype == DType::kBool) return Type::kBool;
  if (dtype == DType::kFloat64) return Type::kDouble;
  return dtype <= DType::kInt64 ? Type::kInt : Type::kFloat;
}

Source parse(std::string_view text, std::span<const CaptureType> captures) {
  std::vector<std::string_view> lines = split(text, ";\r\n");
  if (lines.empty()) lines = {"score float", "const bool 1", "return 0 1"};

  Parser parser(captures);
  size_t line = 0;
  try {
    for (; line + 1 < lines.size(); ++line) parser.read_node(split(lines[line], " \t"));
    return parser.read_return(split(lines[line], " \t"));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(fmt::format("flex_attention: line {} of the program, '{}': {}",
                                            line + 1, lines[line], error.what()));
  }
}

}  // namespace keel::attention
