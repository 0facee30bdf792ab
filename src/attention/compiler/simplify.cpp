#include "attention/compiler/simplify.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "attention/compiler/chain.h"
#include "attention/compiler/linear.h"

namespace keel::attention {
namespace {

// A simpler form, if a rule applies.
using Rewrite = std::optional<Expr>;

// Past this, repeated multiplication rounds noticeably more than a power does.
constexpr int kLargestUnrolledPower = 4;

bool is_commutative(Op op) {
  return op == Op::kAdd || op == Op::kMul || is_extreme(op) || op == Op::kAnd || op == Op::kOr ||
         op == Op::kXor || is_equality(op);
}

// n, if `a` is the int constant 2^n.
std::optional<int> exact_log2(Expr a) {
  if (!a.is_constant() || a.node().integer <= 0) return std::nullopt;
  const auto value = static_cast<uint64_t>(a.node().integer);
  return std::has_single_bit(value) ? std::optional(std::countr_zero(value)) : std::nullopt;
}

// Of a real constant.
bool is_power_of_two(Expr a) {
  int exponent = 0;
  const double value = a.node().real;
  return is_normal(a.type(), value) && std::abs(std::frexp(value, &exponent)) == 0.5;
}

// The int that the real `a` is an exact copy of.
std::optional<Expr> exact_int(Expr a) {
  if (a.op() != Op::kCast) return std::nullopt;
  const int64_t limit = int64_t{1} << (a.type() == Type::kFloat ? 24 : 53);
  const Expr source = a.operand(0);
  if (source.range().lower < -limit || source.range().upper > limit) return std::nullopt;
  return cast(Type::kInt, source);
}

Rewrite unrolled_power(Expr base, Expr exponent) {
  Expr product = cast(base.type(), base.builder().integer(1));
  for (int power = 0; power <= kLargestUnrolledPower; ++power) {
    if (exponent.is(power)) return product;
    product = product * base;
  }
  return std::nullopt;
}

// Bools.

void collect_terms(Op op, Expr value, std::vector<Expr>& terms, int& budget) {
  if (value.op() == op && budget-- > 0) {
    collect_terms(op, value.operand(0), terms, budget);
    collect_terms(op, value.operand(1), terms, budget);
  } else if (std::find(terms.begin(), terms.end(), value) == terms.end()) {
    terms.push_back(value);
  }
}

Expr regroup(Op op, Expr a, Expr b) {
  std::vector<Expr> terms;
  for (const Expr side : {a, b}) {
    int budget = kChainBudget;
    collect_terms(op, side, terms, budget);
  }
  return join_by_axis(
      terms, [](Expr term) { return term; }, [op](Expr x, Expr y) { return verbatim(op, {x, y}); });
}

Rewrite rewrite_not(Expr a) {
  if (a.op() == Op::kNot) return a.operand(0);
  if (!is_comparison(a.op())) return std::nullopt;
  const Expr left = a.operand(0);
  const Expr right = a.operand(1);
  if (a.op() == Op::kEqual) return not_equal(left, right);
  if (a.op() == Op::kNotEqual) return equal(left, right);
  if (is_real(left.type())) return std::nullopt;  // NaN is neither less nor greater.
  return a.op() == Op::kLess ? less_equal(right, left) : less(right, left);
}

Rewrite rewrite_bool(Op op, Expr a, Expr b) {
  if (op == Op::kNot) return rewrite_not(a);
  if (!b.is_constant()) return op == Op::kXor ? Rewrite() : regroup(op, a, b);
  if (op == Op::kAnd) return b.is(1) ? a : b;
  if (op == Op::kOr) return b.is(1) ? b : a;
  return b.is(1) ? ~a : a;
}

// Ints.

Rewrite rewrite_int_extreme(Op op, Expr a, Expr b) {
  if (a == b || a.range().upper <= b.range().lower) return op == Op::kMin ? a : b;
  if (b.range().upper <= a.range().lower) return op == Op::kMin ? b : a;
  return std::nullopt;
}

Rewrite rewrite_int_division(Op op, Expr a, Expr b) {
  if (op == Op::kMod && a.range().lower >= 0 && a.range().upper < b.range().lower) return a;
  const std::optional<int> bits = exact_log2(b);
  if (!bits) return std::nullopt;
  if (op == Op::kMod) return a & a.builder().integer(b.node().integer - 1);
  return make(Op::kShiftRight, {a, a.builder().integer(*bits)});
}

Rewrite rewrite_bitwise(Op op, Expr a, Expr b) {
  if (a == b) return op == Op::kXor ? zero_like(a) : a;
  if (b.is(0)) return op == Op::kAnd ? b : a;
  if (b.is(-1) && op == Op::kAnd) return a;
  return std::nullopt;
}

Rewrite rewrite_int(Op op, Expr a, Expr b) {
  switch (op) {
    case Op::kNeg:
      return scaled(a, -1);
    case Op::kAdd:
      return linear_sum(a, 1, b, 1);
    case Op::kSub:
      return linear_sum(a, 1, b, -1);
    case Op::kMul:
      return b.is_constant() ? scaled(a, b.node().integer) : Rewrite();
    case Op::kAbs:
      if (a.range().lower >= 0) return a;
      if (a.range().upper <= 0) return -a;
      return a.op() == Op::kNeg ? make(Op::kAbs, {a.operand(0)}) : Rewrite();
    case Op::kMin:
    case Op::kMax:
      return rewrite_int_extreme(op, a, b);
    case Op::kFloorDiv:
    case Op::kMod:
      return rewrite_int_division(op, a, b);
    case Op::kPow:
      return a.is(2) ? make(Op::kShiftLeft, {a.builder().integer(1), b}) : unrolled_power(a, b);
    case Op::kNot:
      return a.op() == Op::kNot ? a.operand(0) : Rewrite();
    case Op::kShiftLeft:
      return b.is_constant() ? a * verbatim(op, {a.builder().integer(1), b}) : Rewrite();
    case Op::kShiftRight:
      return b.is(0) ? a : Rewrite();
    default:
      return rewrite_bitwise(op, a, b);
  }
}

// Reals.

// float(q) - float(k) and float(q - k) round the same exact difference.
Rewrite as_distance(Expr a, Expr b) {
  const std::optional<Expr> left = exact_int(a);
  const std::optional<Expr> right = exact_int(b);
  if (!left || !right) return std::nullopt;
  const Expr difference = *left - *right;
  return difference.axis() == Axis::kDistance ? cast(a.type(), difference) : Rewrite();
}

Rewrite rewrite_real_power(Expr base, Expr exponent) {
  if (exponent.is(0.5)) return make(Op::kSqrt, {base});
  if (exponent.is(-0.5) || exponent.is(-1) || exponent.is(-2)) {
    return real_like(base, 1) / make(Op::kPow, {base, -exponent});
  }
  if (!base.is_constant()) return unrolled_power(base, exponent);

  const double value = base.node().real;
  if (value == 1) return base;
  // The logarithm of another base is inexact. That is worth it only where no table can help.
  const bool is_worth_it = is_power_of_two(base) || exponent.axis() == Axis::kMany;
  if (value <= 0 || !std::isfinite(value) || !is_worth_it) return std::nullopt;
  return make(Op::kExp2, {exponent * real_like(base, std::log2(value))});
}

bool is_load_of(Expr a, DType dtype) {
  return a.op() == Op::kLoad && a.builder().signature().captures[a.node().index].dtype == dtype;
}

Rewrite rewrite_real(Op op, Expr a, Expr b) {
  switch (op) {
    case Op::kNeg:
      return a.op() == Op::kNeg ? a.operand(0) : Rewrite();
    case Op::kAbs:
      return a.op() == Op::kNeg || a.op() == Op::kAbs ? make(op, {a.operand(0)}) : Rewrite();
    case Op::kAdd:
      if (b.is(0)) return a;
      if (b.op() == Op::kNeg) return a - b.operand(0);
      return a.op() == Op::kNeg ? b - a.operand(0) : Rewrite();
    case Op::kSub:
      if (b.is(0)) return a;
      return b.op() == Op::kNeg ? a + b.operand(0) : as_distance(a, b);
    case Op::kMul:
      if (b.is(1)) return a;
      return b.is(-1) ? -a : Rewrite();
    case Op::kDiv:
      if (!b.is_constant() || !is_power_of_two(b)) return std::nullopt;
      return is_normal(b.type(), 1 / b.node().real) ? a * (real_like(b, 1) / b) : Rewrite();
    case Op::kMin:
    case Op::kMax:
      return a == b ? a : Rewrite();
    case Op::kPow:
      return rewrite_real_power(a, b);
    case Op::kFloor:
    case Op::kCeil:
    case Op::kTrunc:
    case Op::kRound:
      return a.op() == Op::kCast && !a.is_resized() ? a : Rewrite();
    case Op::kRoundToFloat16:
      return a.op() == op || is_load_of(a, DType::kFloat16) ? a : Rewrite();
    case Op::kRoundToBFloat16:
      return a.op() == op || is_load_of(a, DType::kBFloat16) ? a : Rewrite();
    case Op::kDetach:
      return a.is_active() ? Rewrite() : a;
    default:
      return std::nullopt;
  }
}

// Operations that change the type.

Rewrite rewrite_cast(Type type, Expr a) {
  if (a.type() == type) return a;
  if (type == Type::kBool) return not_equal(a, zero_like(a));
  if (a.is_flag()) return cast(type, a.operand(0));
  if (a.is_resized() && a.type() == Type::kDouble) return cast(type, a.operand(0));
  return type == Type::kInt && is_real(a.type()) ? exact_int(a) : Rewrite();
}

Rewrite rewrite_select(Expr condition, Expr a, Expr b) {
  if (condition.is(1) || a == b) return a;
  if (condition.is(0)) return b;
  if (condition.op() == Op::kNot) return where(condition.operand(0), b, a);
  if (a.type() != Type::kBool) return std::nullopt;
  if (b.is_constant()) return b.is(1) ? ~condition | a : condition & a;
  if (a.is_constant()) return a.is(1) ? condition | b : ~condition & b;
  return std::nullopt;
}

// Drops a clamp that cannot change an inequality, as in max(q - w, 0) <= k.
Rewrite without_idle_clamp(Op op, Expr a, Expr b) {
  const bool left_is_clamped = is_extreme(a.op());
  const Expr clamp = left_is_clamped ? a : b;
  if (!is_extreme(clamp.op())) return std::nullopt;
  const Expr limit = clamp.operand(1);
  const Expr at_limit = left_is_clamped ? verbatim(op, {limit, b}) : verbatim(op, {a, limit});
  const bool needs_both = left_is_clamped == (clamp.op() == Op::kMax);
  if (!at_limit.is(needs_both ? 1 : 0)) return std::nullopt;
  return left_is_clamped ? compare_ints(op, clamp.operand(0), b)
                         : compare_ints(op, a, clamp.operand(0));
}

Rewrite rewrite_comparison(Op op, Expr a, Expr b) {
  if (is_equality(op) && b.is(0) && a.is_flag()) {
    return op == Op::kNotEqual ? a.operand(0) : ~a.operand(0);
  }
  if (is_real(a.type())) {
    const std::optional<Expr> left = exact_int(a);
    const std::optional<Expr> right = exact_int(b);
    return left && right ? make(op, {*left, *right}) : Rewrite();
  }
  if (a == b) return a.builder().boolean(op == Op::kEqual || op == Op::kLessEqual);
  const Rewrite unclamped = is_equality(op) ? Rewrite() : without_idle_clamp(op, a, b);
  return unclamped ? *unclamped : compare_ints(op, a, b);
}

Rewrite rewrite(Expr value) {
  const Op op = value.op();
  const Expr a = value.operand(0);
  const Expr b = value.operands().back();
  if (op == Op::kCast) return rewrite_cast(value.type(), a);
  if (op == Op::kSelect) return rewrite_select(a, value.operand(1), b);
  if (is_comparison(op)) return rewrite_comparison(op, a, b);
  if (value.type() == Type::kBool) return rewrite_bool(op, a, b);
  return value.type() == Type::kInt ? rewrite_int(op, a, b) : rewrite_real(op, a, b);
}

}  // namespace

Expr simplify(Builder& builder, const Node& node) {
  Node ordered = node;
  if (is_commutative(node.op)) {
    // One order lets a + b and b + a share a node, and the rules look for a constant on the right.
    const auto place = [&](NodeId id) { return std::pair{Expr(builder, id).is_constant(), id}; };
    std::vector<NodeId>& operands = ordered.operands;
    if (place(operands[1]) < place(operands[0])) std::swap(operands[0], operands[1]);
  }
  const Expr plain = builder.add(ordered);
  if (plain.op() == Op::kLoad || is_loop(plain.op()) || plain.node().operands.empty()) return plain;
  return rewrite(plain).value_or(plain);
}

}  // namespace keel::attention
