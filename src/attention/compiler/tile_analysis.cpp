#include "attention/compiler/tile_analysis.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "attention/compiler/int_range.h"
#include "attention/compiler/period.h"
#include "attention/compiler/simplify.h"

namespace keel::attention {
namespace {

// Where `known` is true, every value over the tile is a number in [lower, upper]. It turns false
// when an int may have wrapped or a real may be NaN. A bool is always known: `lower` says that it
// is true throughout, and `upper` that it may be true somewhere.
struct Interval {
  Expr lower;
  Expr upper;
  Expr known;
};

Interval between(Expr lower, Expr upper) {
  return {lower, upper,
          is_real(lower.type()) ? less_equal(lower, upper) : lower.builder().boolean(true)};
}

// What the back end supplies.
Interval supplied(Expr value) {
  return between(value.builder().bound(Op::kLower, value),
                 value.builder().bound(Op::kUpper, value));
}

// What holds on every tile.
Interval loosest(Expr value) {
  Builder& builder = value.builder();
  const IntRange range = value.range();
  if (range == kAnyInt) return {zero_like(value), zero_like(value), builder.boolean(false)};
  return between(builder.constant({.type = value.type(), .integer = range.lower}),
                 builder.constant({.type = value.type(), .integer = range.upper}));
}

// Whether the bounds of the operands give useful bounds of `value`. Functions such as exp are left
// out: an implementation of one need not be monotone in the last bit.
bool has_rule(Expr value) {
  const Op op = value.op();
  const bool is_int = value.type() == Type::kInt;
  switch (op) {
    case Op::kQuery:
    case Op::kKey:
    case Op::kDistance:
    case Op::kBlockState:
    case Op::kCast:
    case Op::kSelect:
    case Op::kNot:
    case Op::kDiv:
      return true;
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return !is_int;
    case Op::kShiftRight:
      return value.operand(1).axis() == Axis::kNone;
    case Op::kFloorDiv:
      return is_int && value.operand(1).range().upper > 0;
    default:
      return is_comparison(op) || is_among(op, Op::kNeg, Op::kMax) ||
             is_among(op, Op::kFloor, Op::kRoundToBFloat16);
  }
}

bool is_never_negative(Expr value) {
  if (is_real(value.type())) return value.is_constant() && value.node().real >= 0;
  return value.range().lower >= 0;
}

// For an operation that is monotone in each operand while the other is fixed.
Interval corners(Op op, const Interval& a, const Interval& b) {
  const Expr known = a.known & b.known;
  const auto at = [op](Expr x, Expr y) { return make(op, {x, y}); };
  const Expr ll = at(a.lower, b.lower);
  const Expr lu = at(a.lower, b.upper);
  const Expr ul = at(a.upper, b.lower);
  const Expr uu = at(a.upper, b.upper);
  // With `b` not negative the operation grows with `a`, so half of the corners cannot win.
  if (is_never_negative(b.lower)) return {minimum(ll, lu), maximum(ul, uu), known};
  return {minimum(minimum(ll, lu), minimum(ul, uu)), maximum(maximum(ll, lu), maximum(ul, uu)),
          known};
}

Interval arithmetic(Op op, const Interval& a, const Interval& b) {
  const Expr known = a.known & b.known;
  switch (op) {
    case Op::kNeg:
      return {-a.upper, -a.lower, known};
    case Op::kAbs:
      return {maximum(maximum(a.lower, -a.upper), zero_like(a.lower)), maximum(-a.lower, a.upper),
              known};
    case Op::kAdd:
      return {a.lower + b.lower, a.upper + b.upper, known};
    case Op::kSub:
      return {a.lower - b.upper, a.upper - b.lower, known};
    default:
      return corners(op, a, b);
  }
}

// False unless the operands of an int operation are too small for it to wrap.
Expr cannot_wrap(Expr value, const Interval& a, const Interval& b) {
  Builder& builder = value.builder();
  if (value.range() != kAnyInt) return builder.boolean(true);
  const Expr limit = builder.integer(int64_t{1} << (value.op() == Op::kMul ? 31 : 62));
  const auto is_small = [&](const Interval& x) {
    return less(-limit, x.lower) & less(x.upper, limit);
  };
  return is_small(a) & is_small(b);
}

// NaN inside a tile, from inf - inf or 0 * inf, shows as a bound that is not finite.
Expr is_finite(const Interval& x) {
  const Expr infinity = real_like(x.lower, std::numeric_limits<double>::infinity());
  return less(-infinity, x.lower) & less(x.upper, infinity);
}

Interval guarded_arithmetic(Expr value, const Interval& a, const Interval& b) {
  const Op op = value.op();
  Interval result = arithmetic(op, a, b);
  if (op == Op::kDiv || op == Op::kFloorDiv) {
    result.known = result.known & less(zero_like(b.lower), b.lower);
  }
  if (is_real(value.type())) {
    result.known = result.known & is_finite(result);
  } else if (op != Op::kFloorDiv) {
    result.known = result.known & cannot_wrap(value, a, b);
  }
  return result;
}

Interval comparison(Op op, const Interval& a, const Interval& b) {
  const Expr known = a.known & b.known;
  if (op == Op::kLess || op == Op::kLessEqual) {
    return between(known & make(op, {a.upper, b.lower}), ~known | make(op, {a.lower, b.upper}));
  }
  const Expr all_equal = known & less_equal(a.upper, b.lower) & less_equal(b.upper, a.lower);
  const Expr any_equal = ~known | (less_equal(a.lower, b.upper) & less_equal(b.lower, a.upper));
  return op == Op::kEqual ? between(all_equal, any_equal) : between(~any_equal, ~all_equal);
}

Interval selection(const Interval& condition, const Interval& a, const Interval& b) {
  const bool is_bool = a.lower.type() == Type::kBool;
  const auto pick = [&](Expr if_true, Expr if_false, Op if_mixed) {
    if (condition.lower == condition.upper) return where(condition.lower, if_true, if_false);
    return where(condition.lower, if_true,
                 where(condition.upper, make(if_mixed, {if_true, if_false}), if_false));
  };
  return {pick(a.lower, b.lower, is_bool ? Op::kAnd : Op::kMin),
          pick(a.upper, b.upper, is_bool ? Op::kOr : Op::kMax), pick(a.known, b.known, Op::kAnd)};
}

Interval leaf(Expr value) {
  if (value.op() != Op::kDistance) return supplied(value);
  return arithmetic(Op::kSub, supplied(value.builder().index(Op::kQuery)),
                    supplied(value.builder().index(Op::kKey)));
}

Interval apply_rule(Expr value, const std::vector<Interval>& operands) {
  if (operands.empty()) return leaf(value);
  const Op op = value.op();
  const Interval& a = operands.front();
  const Interval& b = operands.back();
  if (is_comparison(op)) return comparison(op, a, b);
  switch (op) {
    case Op::kCast:
      return {cast(value.type(), a.lower), cast(value.type(), a.upper), a.known};
    case Op::kSelect:
      return selection(a, operands[1], b);
    case Op::kNot:
      return {~a.upper, ~a.lower, a.known};
    case Op::kXor:
      return between((a.lower & ~b.upper) | (~a.upper & b.lower),
                     (a.upper & ~b.lower) | (~a.lower & b.upper));
    case Op::kNeg:
    case Op::kAbs:
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul:
    case Op::kDiv:
    case Op::kFloorDiv:
      return guarded_arithmetic(value, a, b);
    default:  // The rest never decrease as an operand grows. A shift's count is fixed over a tile.
      if (operands.size() == 1) return {make(op, {a.lower}), make(op, {a.upper}), a.known};
      return {make(op, {a.lower, b.lower}), make(op, {a.upper, b.upper}), a.known & b.known};
  }
}

// Ranges that overlap still cannot meet if their residues differ.
Interval tightened(const Interval& plain, Expr value, const Congruences& congruences) {
  if (!is_equality(value.op())) return plain;
  const Expr possible = congruences.may_be_equal(value.operand(0), value.operand(1));
  return value.op() == Op::kEqual ? between(plain.lower, plain.upper & possible)
                                  : between(plain.lower | ~possible, plain.upper);
}

}  // namespace

TileTests analyse_tiles(Expr keep, int period) {
  std::optional<Congruences> congruences;
  if (period > 1) congruences.emplace(keep, period);

  // Every value gets an interval. Those inside a supplied value go unused, and are dropped later.
  std::unordered_map<NodeId, Interval> intervals;
  std::unordered_set<NodeId> tabulated;
  const auto interval_of = [&](Expr value) {
    if (value.axis() == Axis::kNone) return between(value, value);
    if (const auto bounds = congruences ? congruences->bounds_of(value) : std::nullopt) {
      return between(bounds->first, bounds->second);
    }
    std::vector<Interval> operands;
    bool suits_intervals = has_rule(value);
    for (const NodeId id : value.node().operands) {
      operands.push_back(intervals.at(id));
      suits_intervals = suits_intervals && !tabulated.contains(id);
    }
    if (is_single(value.axis()) && !suits_intervals) {
      tabulated.insert(value.id());
      return supplied(value);
    }
    const Interval result = has_rule(value) ? apply_rule(value, operands) : loosest(value);
    return congruences ? tightened(result, value, *congruences) : result;
  };
  for (const Expr value : keep.builder().reachable({keep})) {
    intervals.emplace(value.id(), interval_of(value));
  }
  const Interval& result = intervals.at(keep.id());
  return {.any_kept = result.upper, .all_kept = result.lower};
}

}  // namespace keel::attention
