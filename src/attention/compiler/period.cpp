#include "attention/compiler/period.h"

#include <bit>
#include <numeric>
#include <vector>

#include "attention/compiler/int_range.h"
#include "attention/compiler/simplify.h"

namespace keel::attention {
namespace {

// The constant that `value` is a remainder by, or 1.
int64_t divisor_of(Expr value) {
  const bool divides = value.op() == Op::kMod || value.op() == Op::kAnd;
  if (!divides || value.type() != Type::kInt || !value.operand(1).is_constant()) return 1;
  const int64_t constant = value.operand(1).node().integer;
  if (constant < 1 || constant > INT32_MAX) return 1;
  if (value.op() == Op::kMod) return constant;
  return std::has_single_bit(static_cast<uint64_t>(constant + 1)) ? constant + 1 : 1;
}

int64_t power_of_two_in(int64_t number) { return number & -number; }

Expr residue_of(Expr value, int64_t modulus) {
  return make(Op::kMod, {value, value.builder().integer(modulus)});
}

Expr without_abs(Expr value) { return value.op() == Op::kAbs ? value.operand(0) : value; }

}  // namespace

Congruences::Congruences(Expr keep, int period) : period_(period) {
  Builder& builder = keep.builder();
  const auto first = [&](Op op) { return builder.bound(Op::kLower, builder.index(op)); };
  const auto at_corner = [&](Expr value) {
    if (value.op() == Op::kQuery || value.op() == Op::kKey) return first(value.op());
    if (value.op() == Op::kDistance) return first(Op::kQuery) - first(Op::kKey);
    Node node = value.node();
    for (NodeId& operand : node.operands) operand = at_corner_.at(operand).id();
    return builder.add(node);
  };
  for (const Expr value : builder.reachable({keep})) {
    moduli_.emplace(value.id(), modulus_of(value));
    at_corner_.emplace(value.id(), at_corner(value));
  }
}

int64_t Congruences::modulus_of(Expr value) const {
  if (value.axis() == Axis::kNone) return period_;
  if (value.type() != Type::kInt) return 1;
  int64_t common = period_;
  for (const NodeId id : value.node().operands) common = std::gcd(common, moduli_.at(id));
  switch (value.op()) {
    case Op::kQuery:
    case Op::kKey:
    case Op::kDistance:
    case Op::kNeg:
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul:  // A wrap takes off a multiple of 2^64.
      return value.range() == kAnyInt ? power_of_two_in(common) : common;
    case Op::kNot:
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return power_of_two_in(common);
    case Op::kMod:
      return std::gcd(common, divisor_of(value));
    case Op::kAbs:
      return std::gcd(common, 2);
    default:
      return 1;
  }
}

int64_t Congruences::selectivity(Expr value) const {
  const int64_t divisor = divisor_of(value);
  if (divisor == 1 || value.axis() == Axis::kNone) return 1;
  return std::gcd(divisor, moduli_.at(without_abs(value.operand(0)).id()));
}

std::optional<std::pair<Expr, Expr>> Congruences::bounds_of(Expr value) const {
  const int64_t known = selectivity(value);
  if (known == 1) return std::nullopt;
  Builder& builder = value.builder();
  const Expr dividend = value.operand(0);
  const Expr residue = residue_of(at_corner_.at(without_abs(dividend).id()), known);
  const Expr other = dividend.op() == Op::kAbs ? residue_of(-residue, known) : residue;
  return {{minimum(residue, other),
           maximum(residue, other) + builder.integer(divisor_of(value) - known)}};
}

Expr Congruences::may_be_equal(Expr a, Expr b) const {
  Builder& builder = a.builder();
  const int64_t modulus = std::gcd(moduli_.at(a.id()), moduli_.at(b.id()));
  if (a.type() != Type::kInt || modulus == 1) return builder.boolean(true);
  return equal(residue_of(at_corner_.at(a.id()), modulus),
               residue_of(at_corner_.at(b.id()), modulus));
}

int period_of(Expr keep) {
  std::vector<Expr> remainders = keep.builder().reachable({keep});
  std::erase_if(remainders, [](Expr value) { return divisor_of(value) == 1; });
  int best = 1;
  double most_selective = 1;
  for (int period = 2; period <= kLongestPeriod && !remainders.empty(); ++period) {
    const Congruences congruences(keep, period);
    double selectivity = 1;
    for (const Expr value : remainders) {
      selectivity *= static_cast<double>(congruences.selectivity(value));
    }
    if (selectivity > most_selective) {
      best = period;
      most_selective = selectivity;
    }
  }
  return best;
}

}  // namespace keel::attention
