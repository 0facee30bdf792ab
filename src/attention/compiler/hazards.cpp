#include "attention/compiler/hazards.h"

#include <algorithm>
#include <unordered_map>

#include "attention/compiler/derivative.h"
#include "attention/compiler/simplify.h"
#include "device/fault.h"

namespace keel::attention {
namespace {

std::vector<Risk> own_hazards(Expr value) {
  Builder& builder = value.builder();
  if (value.op() == Op::kInside) return {{value.operand(0), value.operand(1)}};
  const bool divides = value.op() == Op::kFloorDiv || value.op() == Op::kMod;
  if (divides && value.type() == Type::kInt && value.operand(1).range().contains(0)) {
    return {{value.operand(1), builder.integer(device::kNoSize)}};
  }
  std::vector<Risk> indices;
  for (int dim = 0; value.op() == Op::kLoad && dim < std::ssize(value.node().operands); ++dim) {
    const Expr size = builder.add({.op = Op::kSize, .index = value.node().index, .dim = dim});
    indices.push_back({value.operand(dim), size});
  }
  return indices;
}

Fault fault_at(const Risk& hazard) {
  const auto [value, size] = hazard;
  if (size.is(device::kNoSize)) return {equal(value, zero_like(value)), hazard};
  return {less(value, -size) | less_equal(size, value), hazard};
}

Fault first_of(const Fault& a, const Fault& b) {
  if (b.occurs.is(0)) return a;
  return {a.occurs | b.occurs,
          {where(a.occurs, a.culprit.value, b.culprit.value),
           where(a.occurs, a.culprit.size, b.culprit.size)}};
}

class FaultFinder {
 public:
  FaultFinder(Expr keep, Expr score, std::span<const Risk> suspects)
      : builder_(&keep.builder()), has_scores_(are_on_score(suspects)) {
    for (const Expr value : builder_->reachable({keep, score})) {
      Fault fault = inherited(value);
      for (const Risk& hazard : own_hazards(value)) {
        if (std::ranges::count(suspects, hazard) != 0) fault = first_of(fault, fault_at(hazard));
      }
      faults_.emplace(value.id(), fault);
    }
  }

  const Fault& of(Expr value) const { return faults_.at(value.id()); }

  // An audit that has no scores takes a condition on them to hold.
  Fault only_if(Expr condition, const Fault& fault) const {
    if (!has_scores_ && condition.depends_on(kOnScore)) return fault;
    return {condition & fault.occurs, fault.culprit};
  }

 private:
  Fault inherited(Expr value) const {
    if (value.op() == Op::kSelect) {
      const Expr condition = value.operand(0);
      return first_of(of(condition), first_of(only_if(condition, of(value.operand(1))),
                                              only_if(~condition, of(value.operand(2)))));
    }
    if (value.type() == Type::kBool && (value.op() == Op::kAnd || value.op() == Op::kOr)) {
      const auto unless_decided_by = [&](Expr other, Expr own) {
        const Expr leaves_open = value.op() == Op::kAnd ? other : ~other;
        return only_if(leaves_open | of(other).occurs, of(own));
      };
      return first_of(unless_decided_by(value.operand(1), value.operand(0)),
                      unless_decided_by(value.operand(0), value.operand(1)));
    }
    if (is_loop(value.op())) return of_any_element(value.operand(0), of(value.operand(1)));
    Fault fault{builder_->boolean(false), {builder_->integer(0), builder_->integer(0)}};
    for (const Expr operand : value.operands()) fault = first_of(fault, of(operand));
    return fault;
  }

  // That of the row's last element that has one.
  Fault of_any_element(Expr element, const Fault& fault) const {
    const auto fold = [&](Op loop, Expr term) { return make(loop, {element, term}); };
    const Expr none = builder_->integer(-1);
    const Expr last = fault.occurs.depends_on(kOnElement)
                          ? fold(Op::kGreatest, where(fault.occurs, element, none))
                          : where(fault.occurs, builder_->integer(element.range().upper), none);
    const auto at_last = [&](Expr term) {
      if (!term.depends_on(kOnElement)) return term;
      return fold(Op::kSum, where(equal(element, last), term, zero_like(term)));
    };
    return {fault.occurs.depends_on(kOnElement) ? less(none, last) : fault.occurs,
            {at_last(fault.culprit.value), at_last(fault.culprit.size)}};
  }

  Builder* builder_;
  bool has_scores_;
  std::unordered_map<NodeId, Fault> faults_;
};

}  // namespace

std::vector<Risk> hazards_of(Expr keep, Expr score) {
  std::vector<Risk> hazards;
  for (const Expr value : keep.builder().reachable({keep, score})) {
    for (const Risk& hazard : own_hazards(value)) {
      if (std::ranges::count(hazards, hazard) == 0) hazards.push_back(hazard);
    }
  }
  return hazards;
}

bool are_on_score(std::span<const Risk> hazards) {
  return std::ranges::any_of(hazards, [](const Risk& x) { return x.value.depends_on(kOnScore); });
}

Fault fault_of(Expr keep, Expr score, std::span<const Risk> suspects) {
  const FaultFinder faults(keep, score, suspects);
  const auto [occurs, culprit] = first_of(faults.of(keep), faults.only_if(keep, faults.of(score)));
  return {without_marks(occurs), {without_marks(culprit.value), without_marks(culprit.size)}};
}

}  // namespace keel::attention
