#include "attention/compiler/derivative.h"

#include <algorithm>
#include <numbers>
#include <span>
#include <unordered_map>

#include "attention/compiler/simplify.h"
#include "base/error.h"

namespace keel::attention {
namespace {

// A derivative: gain * factor where `live`, and exactly zero elsewhere.
//
// Keeping `live` apart stops a zero from meeting an infinity further on, as it would in
// sqrt(max(s, 0)). Keeping `gain` apart lets the constants of c * tanh(s / c) cancel.
struct Tangent {
  Expr live;
  Expr factor;
  double gain = 1;

  bool is_zero() const { return live.is(0); }
  Expr value_if_live() const { return factor * real_like(factor, gain); }
  Expr value() const { return where(live, value_if_live(), zero_like(factor)); }

  Tangent only_if(Expr condition) const { return {live & condition, factor, gain}; }
};

Tangent operator*(const Tangent& tangent, double constant) {
  const double gain = tangent.gain * constant;
  if (is_normal(tangent.factor.type(), gain)) return {tangent.live, tangent.factor, gain};
  return {tangent.live, tangent.value_if_live() * real_like(tangent.factor, constant)};
}

Tangent operator*(const Tangent& tangent, Expr by) {
  if (by.is_constant()) return tangent * by.node().real;
  return {tangent.live, tangent.factor * by, tangent.gain};
}

Tangent operator/(const Tangent& tangent, Expr by) {
  if (by.is_constant() && is_normal(by.type(), by.node().real))
    return tangent * (1.0 / by.node().real);
  return {tangent.live, tangent.factor / by, tangent.gain};
}

Tangent operator+(const Tangent& a, const Tangent& b) {
  if (a.is_zero()) return b;
  if (b.is_zero()) return a;
  if (a.live == b.live) return {a.live, a.value_if_live() + b.value_if_live()};
  return {a.live | b.live, a.value() + b.value()};
}

Tangent operator-(const Tangent& a, const Tangent& b) { return a + b * -1.0; }

Tangent choose(Expr condition, const Tangent& a, const Tangent& b) {
  if (b.is_zero()) return a.only_if(condition);
  if (a.is_zero()) return b.only_if(~condition);
  return {where(condition, a.live, b.live), where(condition, a.value_if_live(), b.value_if_live())};
}

Tangent summed(Expr element, const Tangent& term) {
  if (term.is_zero()) return term;
  return {element.builder().boolean(true), make(Op::kSum, {element, term.value()})};
}

// Of y = op(x).
Tangent unary_tangent(Expr y, const Tangent& dx) {
  const Expr x = y.operand(0);
  const Expr zero = real_like(y, 0);
  const Expr one = real_like(y, 1);
  const auto call = [](Op op, Expr argument) { return make(op, {argument}); };
  switch (y.op()) {
    case Op::kRoundToFloat16:
    case Op::kRoundToBFloat16:
      return dx;
    case Op::kCast:
      return {dx.live, cast(y.type(), dx.value_if_live())};
    case Op::kNeg:
      return dx * -1.0;
    case Op::kAbs:
      return dx * where(less(zero, x), one, where(less(x, zero), -one, zero));
    case Op::kSqrt:
      return dx / y * 0.5;
    case Op::kExp:
      return dx * y;
    case Op::kExp2:
      return dx * y * std::numbers::ln2;
    case Op::kExpm1:
      return dx * (y + one);
    case Op::kLog:
      return dx / x;
    case Op::kLog2:
      return dx / x * std::numbers::log2e;
    case Op::kLog1p:
      return dx / (x + one);
    case Op::kSin:
      return dx * call(Op::kCos, x);
    case Op::kCos:
      return dx * call(Op::kSin, x) * -1.0;
    case Op::kTan:
      return dx * (one + y * y);
    case Op::kAsin:
      return dx / call(Op::kSqrt, one - x * x);
    case Op::kAcos:
      return dx / call(Op::kSqrt, one - x * x) * -1.0;
    case Op::kAtan:
      return dx / (one + x * x);
    case Op::kSinh:
      return dx * call(Op::kCosh, x);
    case Op::kCosh:
      return dx * call(Op::kSinh, x);
    case Op::kTanh:
      return dx * (one - y * y);
    case Op::kErf:
      return dx * call(Op::kExp, -(x * x)) * (2 * std::numbers::inv_sqrtpi);
    case Op::kErfc:
      return dx * call(Op::kExp, -(x * x)) * (-2 * std::numbers::inv_sqrtpi);
    default:
      fail("attention compiler: '{}' has no derivative", name_of(y.op()));
  }
}

// Of y = op(a, b).
Tangent binary_tangent(Expr y, const Tangent& da, const Tangent& db) {
  const Expr a = y.operand(0);
  const Expr b = y.operand(1);
  const Expr zero = real_like(y, 0);
  const Expr one = real_like(y, 1);
  switch (y.op()) {
    case Op::kAdd:
      return da + db;
    case Op::kSub:
      return da - db;
    case Op::kMul:
      return a == b ? da * a * 2.0 : da * b + db * a;
    case Op::kDiv:
      return (da - db * y) / b;
    case Op::kMod:
      return da - db * make(Op::kFloorDiv, {a, b});
    case Op::kFmod:
      return da - db * make(Op::kTrunc, {a / b});
    case Op::kMin:
    case Op::kMax: {
      const Expr a_loses = y.op() == Op::kMax ? less(a, b) : less(b, a);
      const Expr b_loses = y.op() == Op::kMax ? less(b, a) : less(a, b);
      const Expr share = where(equal(a, b), real_like(y, 0.5), one);
      return (da.only_if(~a_loses) + db.only_if(~b_loses)) * share;
    }
    case Op::kPow: {
      const Tangent by_base = da * b * make(Op::kPow, {a, b - one});
      const Tangent by_exponent = db * y * make(Op::kLog, {a});
      return by_base.only_if(not_equal(b, zero)) +
             by_exponent.only_if(~(equal(a, zero) & less_equal(zero, b)));
    }
    case Op::kAtan2: {
      const Expr squared_radius = a * a + b * b;
      return ((da * b - db * a) / squared_radius).only_if(not_equal(squared_radius, zero));
    }
    default:
      fail("attention compiler: '{}' has no derivative", name_of(y.op()));
  }
}

// Whether no gradient passes through `value`. What a load gives came from ints.
bool is_flat(Expr value) {
  const Op op = value.op();
  return !is_real(value.type()) || op == Op::kLoad || op == Op::kDetach || op == Op::kGreatest ||
         op == Op::kFloorDiv || is_among(op, Op::kFloor, Op::kRound);
}

// Of the last of `values`, by the score, a load or a sum. All that is not listed is a constant.
Expr derivative_by(Expr variable, std::span<const Expr> values) {
  Builder& builder = variable.builder();
  const Expr never = builder.boolean(false);
  const Expr zero = zero_like(variable);
  std::unordered_map<NodeId, Tangent> tangents;  // Of the values that `variable` reaches.
  tangents.emplace(variable.id(), Tangent{builder.boolean(true), real_like(variable, 1)});
  const auto is_reached = [&](NodeId id) { return tangents.contains(id); };
  const auto find = [&](Expr y) {
    return is_reached(y.id()) ? tangents.at(y.id()) : Tangent{never, cast(y.type(), zero)};
  };
  const auto tangent_of = [&](Expr y) {
    const auto of_operand = [&](size_t position) { return find(y.operand(position)); };
    if (y.op() == Op::kSelect) return choose(y.operand(0), of_operand(1), of_operand(2));
    if (y.op() == Op::kSum) return summed(y.operand(0), of_operand(1));
    if (y.node().operands.size() == 1) return unary_tangent(y, of_operand(0));
    return binary_tangent(y, of_operand(0), of_operand(1));
  };
  for (const Expr y : values) {
    if (!is_flat(y) && std::ranges::any_of(y.node().operands, is_reached)) {
      tangents.emplace(y.id(), tangent_of(y));
    }
  }
  return find(values.back()).value();
}

// The derivatives of the last of `values` by the loads inside `sum`, in two factors. The first is
// the same for the whole row.
void add_slopes_within(Expr sum, std::span<const Expr> values, std::vector<LoadSlope>& slopes) {
  Builder& builder = sum.builder();
  const Expr slope = without_marks(derivative_by(sum, values));
  const Expr term = sum.operand(1);
  if (slope.is(0) || !term.depends_on(kOnElement)) return;
  std::vector<Expr> body = builder.reachable({term});
  std::erase_if(body, [](Expr value) { return !value.depends_on(kOnElement); });
  for (const Expr load : body) {
    if (!builder.is_trainable_load(load.node())) continue;
    const Expr element_slope = without_marks(cast(Type::kFloat, derivative_by(load, body)));
    if (element_slope.is(0)) continue;
    slopes.push_back({.load = without_marks(load),
                      .slope = slope,
                      .elements = static_cast<int>(sum.operand(0).node().integer),
                      .element_slope = element_slope});
  }
}

}  // namespace

Expr derivative(Expr value) {
  Builder& builder = value.builder();
  const Expr score = builder.add({.op = Op::kScore, .type = Type::kFloat});
  return derivative_by(score, builder.reachable({value}));
}

std::vector<LoadSlope> derivatives_by_loads(Expr value) {
  Builder& builder = value.builder();
  const std::vector<Expr> values = builder.reachable({value});
  std::vector<LoadSlope> slopes;
  for (const Expr load : values) {
    if (!builder.is_trainable_load(load.node()) || load.depends_on(kOnElement)) continue;
    const Expr slope = without_marks(derivative_by(load, values));
    if (!slope.is(0)) slopes.push_back({without_marks(load), slope});
  }
  for (const Expr sum : values) {
    if (sum.op() == Op::kSum && !is_flat(sum) && sum.is_active())
      add_slopes_within(sum, values, slopes);
  }
  return slopes;
}

Expr without_marks(Expr value) {
  if (value.node().operands.empty()) return value;
  Builder& builder = value.builder();
  std::unordered_map<NodeId, NodeId> copies;
  for (const Expr original : builder.reachable({value})) {
    Node node = original.node();
    for (NodeId& operand : node.operands) operand = copies.at(operand);
    if (node.op == Op::kDetach || node.op == Op::kInside) {
      copies[original.id()] = node.operands[0];
    } else {
      const bool is_same = node.operands == original.node().operands;
      copies[original.id()] = (is_same ? original : simplify(builder, node)).id();
    }
  }
  return {builder, copies.at(value.id())};
}

}  // namespace keel::attention
