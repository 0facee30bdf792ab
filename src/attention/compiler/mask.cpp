#include "attention/compiler/mask.h"

#include <limits>
#include <unordered_map>

#include "attention/compiler/simplify.h"

namespace keel::attention {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// 1 or -1 if `value` is always finite and of that sign, and otherwise 0.
int sign_of(Expr value) {
  if (value.op() == Op::kCast) {
    const IntRange range = value.operand(0).range();
    return (range.lower > 0 ? 1 : 0) - (range.upper < 0 ? 1 : 0);
  }
  if (!value.is_constant() || value.is(kInfinity) || value.is(-kInfinity)) return 0;
  return (value.node().real > 0 ? 1 : 0) - (value.node().real < 0 ? 1 : 0);
}

// Splits each real into the condition under which it is not an infinity of a given sign, and what
// it is then. Both signs are needed, since s - where(c, 0, inf) masks too.
class Splitter {
 public:
  explicit Splitter(Expr root) : builder_(&root.builder()) {
    for (const Expr value : builder_->reachable({root})) {
      if (!is_real(value.type())) continue;
      negative_.emplace(value.id(), split(value, -1));
      positive_.emplace(value.id(), split(value, 1));
    }
  }

  MaskedValue of(Expr value, int sign) const {
    return (sign < 0 ? negative_ : positive_).at(value.id());
  }

 private:
  MaskedValue whole(Expr value) const { return {builder_->boolean(true), value}; }

  MaskedValue split(Expr value, int sign) const {
    switch (value.op()) {
      case Op::kConst:
        return {builder_->boolean(!value.is(sign * kInfinity)), value};
      case Op::kLoad:
        return split_load(value, sign);
      case Op::kSelect:
        return split_select(value, sign);
      case Op::kAdd:
        return split_both(value, sign, sign);
      case Op::kSub:
        return split_both(value, sign, -sign);
      case Op::kMin:
        return sign < 0 ? split_both(value, sign, sign) : whole(value);
      case Op::kMax:
        return sign > 0 ? split_both(value, sign, sign) : whole(value);
      case Op::kMul:
      case Op::kDiv:
        return split_scaled(value, sign);
      case Op::kNeg:
        return split_operand(value, -sign);
      case Op::kRoundToFloat16:
      case Op::kRoundToBFloat16:
      case Op::kDetach:
        return split_operand(value, sign);
      case Op::kCast:
        return value.is_resized() ? split_resized(value, sign) : whole(value);
      case Op::kLog:
      case Op::kLog2:
        return sign < 0 ? split_logarithm(value) : whole(value);
      default:
        return whole(value);
    }
  }

  // A bias along one axis, such as one for padding, has cheap bounds that show where it masks.
  MaskedValue split_load(Expr value, int sign) const {
    if (sign > 0 || !is_single(value.axis())) return whole(value);
    return {not_equal(value, real_like(value, -kInfinity)), value};
  }

  MaskedValue split_select(Expr value, int sign) const {
    const Expr condition = value.operand(0);
    const MaskedValue a = of(value.operand(1), sign);
    const MaskedValue b = of(value.operand(2), sign);
    const Expr keep = where(condition, a.keep, b.keep);
    if (keep.depends_on(kOnScore)) return {a.keep | b.keep, value};
    if (b.keep.is(0)) return {keep, a.value};
    if (a.keep.is(0)) return {keep, b.value};
    return {keep, where(condition, a.value, b.value)};
  }

  // For an operation that is infinite if either operand is.
  MaskedValue split_both(Expr value, int a_sign, int b_sign) const {
    const MaskedValue a = of(value.operand(0), a_sign);
    const MaskedValue b = of(value.operand(1), b_sign);
    return {a.keep & b.keep, make(value.op(), {a.value, b.value})};
  }

  MaskedValue split_operand(Expr value, int sign) const {
    const MaskedValue a = of(value.operand(0), sign);
    return {a.keep, make(value.op(), {a.value})};
  }

  MaskedValue split_resized(Expr value, int sign) const {
    const MaskedValue a = of(value.operand(0), sign);
    return {a.keep, cast(value.type(), a.value)};
  }

  MaskedValue split_scaled(Expr value, int sign) const {
    const bool scale_is_first = value.op() == Op::kMul && sign_of(value.operand(0)) != 0;
    const Expr scale = value.operand(scale_is_first ? 0 : 1);
    if (sign_of(scale) == 0) return whole(value);
    const MaskedValue a = of(value.operand(scale_is_first ? 1 : 0), sign * sign_of(scale));
    return {a.keep, make(value.op(), {a.value, scale})};
  }

  // log(float(c)) is 0 or -inf.
  MaskedValue split_logarithm(Expr value) const {
    const Expr argument = value.operand(0);
    if (!argument.is_flag() || argument.depends_on(kOnScore)) return whole(value);
    return {argument.operand(0), zero_like(value)};
  }

  Builder* builder_;
  std::unordered_map<NodeId, MaskedValue> negative_;
  std::unordered_map<NodeId, MaskedValue> positive_;
};

}  // namespace

MaskedValue extract_mask(Expr score) { return Splitter(score).of(score, -1); }

}  // namespace keel::attention
