// The typed expression graph that a modification becomes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "attention/compiler/axis.h"

namespace keel::attention {

enum class Type : uint8_t {
  kBool,
  kInt,     // int64, wrapping.
  kFloat,   // float32.
  kDouble,  // float64.
};

constexpr bool is_real(Type type) { return type == Type::kFloat || type == Type::kDouble; }

// Operands have the node's type unless a comment says otherwise, and a real is a float or a double.
// Every operation is total: none traps, whatever its operands.
// clang-format off
enum class Op : uint8_t {
  // Leaves.
  kConst,
  kScore,       // Already scaled.
  kBatch, kHead, kQuery, kKey,
  kDistance,    // Query - key.
  kBlockState,  // The block mask's BlockState at this pair, as an int.
  kSize,        // Size `dim` of capture `index`.
  kLower,       // Least and greatest value over a tile of Program::bounded[index].
  kUpper,
  kElement,     // Each place in a row of `integer` elements, which is at least 2.

  // An element of capture `index`, with one int operand for each dimension. A negative index counts
  // from the end, and one that is still outside is clamped. hazards.h makes that an error.
  kLoad,

  kCast,    // From any other type. Real to int truncates and saturates, and NaN gives 0.
  kSelect,  // (bool, then, else)

  // (kElement, int or real). A loop that folds the second operand over the row, from first to last.
  // The greatest element has no derivative.
  kSum, kGreatest,

  // Int or real. Minimum and maximum propagate NaN. Floor division and modulo have Python's signs.
  // On ints, both give 0 for a zero divisor, and a negative power is 0 unless the base is 1 or -1.
  kNeg, kAbs, kAdd, kSub, kMul, kMin, kMax, kFloorDiv, kMod, kPow,

  // Bool or int.
  kNot, kAnd, kOr, kXor,

  // Int. A count outside [0, 63] shifts every bit out; the right shift is arithmetic.
  kShiftLeft, kShiftRight,

  // (int, int size). The first, which is a fault unless it is an index into so many elements. Gone
  // after `compile`.
  kInside,

  // Two ints, two floats or two doubles, giving a bool.
  kLess, kLessEqual, kEqual, kNotEqual,

  // Real. kRound rounds halves to even; kFmod has C's sign. Only a float rounds to 16 bits.
  kDiv, kFmod, kAtan2,
  kFloor, kCeil, kTrunc, kRound, kRoundToFloat16, kRoundToBFloat16,
  kSqrt, kExp, kExp2, kExpm1, kLog, kLog2, kLog1p,
  kSin, kCos, kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kTanh, kErf, kErfc,
  kDetach,  // The identity, with no derivative. Gone after `compile`.
};
// clang-format on

// The enumerator in snake case without its prefix, as in "floor_div" and "round_to_bfloat16".
std::string_view name_of(Op op);
std::optional<Op> op_named(std::string_view name);

// "bool", "int", "float" or "double".
std::string_view name_of(Type type);

// In the order of Op, with both ends.
constexpr bool is_among(Op op, Op first, Op last) { return op >= first && op <= last; }

constexpr bool is_bound(Op op) { return op == Op::kLower || op == Op::kUpper; }
constexpr bool is_loop(Op op) { return op == Op::kSum || op == Op::kGreatest; }
constexpr Op step_of(Op loop) { return loop == Op::kSum ? Op::kAdd : Op::kMax; }
constexpr bool is_extreme(Op op) { return op == Op::kMin || op == Op::kMax; }
constexpr bool is_comparison(Op op) { return is_among(op, Op::kLess, Op::kNotEqual); }
constexpr bool is_equality(Op op) { return op == Op::kEqual || op == Op::kNotEqual; }

using NodeId = int32_t;

struct Node {
  Op op = Op::kConst;
  Type type = Type::kInt;
  std::vector<NodeId> operands{};
  int64_t integer = 0;  // An int or bool constant, or the length of a row.
  double real = 0;      // A real constant, rounded to its type.
  int index = 0;
  int dim = 0;
};

// The leaves that a value depends on, as a set of bits.
using Dependence = uint16_t;
inline constexpr Dependence kOnScore = 1;
inline constexpr Dependence kOnBatch = 2;
inline constexpr Dependence kOnHead = 4;
inline constexpr Dependence kOnQuery = 8;
inline constexpr Dependence kOnKey = 16;
inline constexpr Dependence kOnDistance = 32;  // Through kDistance, which sets neither one above.
inline constexpr Dependence kOnBlockState = 64;
inline constexpr Dependence kOnTile = 128;     // Through kLower or kUpper.
inline constexpr Dependence kOnElement = 256;  // Such a value exists only inside a loop.

constexpr Axis axis_of(Dependence dependence) {
  switch (dependence & ~(kOnBatch | kOnHead)) {
    case 0:
      return Axis::kNone;
    case kOnQuery:
      return Axis::kQuery;
    case kOnKey:
      return Axis::kKey;
    case kOnDistance:
      return Axis::kDistance;
    default:
      return Axis::kMany;
  }
}

constexpr bool is_single(Axis axis) { return axis != Axis::kNone && axis != Axis::kMany; }

// Operands come before their users, and no two nodes are equal.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Dependence> dependence;  // For each node.

  const Node& operator[](NodeId id) const { return nodes[id]; }

  // The nodes that `roots` need, themselves included, in ascending order.
  std::vector<NodeId> reachable(std::span<const NodeId> roots) const;

  bool is_in_loop(NodeId id) const { return (dependence[id] & kOnElement) != 0; }

  // Those of them that must be computed again for each element of the roots' row.
  std::vector<NodeId> loop_body(std::span<const NodeId> roots) const;
};

}  // namespace keel::attention
