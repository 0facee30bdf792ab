#include "attention/compiler/linear.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "attention/compiler/chain.h"
#include "attention/compiler/int_range.h"

namespace keel::attention {
namespace {

// A constant plus multiples of nodes that are not sums themselves.
class LinearForm {
 public:
  explicit LinearForm(Builder& builder) : builder_(&builder) {}

  void add(Expr value, int64_t factor) {
    int budget = kChainBudget;
    add(value, factor, budget);
  }

  // Removes the term in `value`, and returns its factor.
  int64_t take(Expr value) {
    const auto term = factors_.extract(value.id());
    return term ? term.mapped() : 0;
  }

  // Turns opposite multiples of the query and the key into one of the distance.
  void find_distance() {
    const Expr query = builder_->index(Op::kQuery);
    const Expr key = builder_->index(Op::kKey);
    const int64_t on_query = take(query);
    const int64_t on_key = take(key);
    if (on_query == wrapping_neg(on_key)) {
      add_term(builder_->index(Op::kDistance), on_query);
    } else {
      add_term(query, on_query);
      add_term(key, on_key);
    }
  }

  bool depends_on(Dependence leaves) const {
    return std::any_of(factors_.begin(), factors_.end(), [&](const auto& term) {
      return Expr(*builder_, term.first).depends_on(leaves);
    });
  }

  std::vector<std::pair<Expr, int64_t>> terms() const {
    std::vector<std::pair<Expr, int64_t>> terms;
    terms.reserve(factors_.size());
    for (const auto& [id, factor] : factors_) terms.emplace_back(Expr(*builder_, id), factor);
    return terms;
  }

  void negate() {
    constant_ = wrapping_neg(constant_);
    for (auto& [id, factor] : factors_) factor = wrapping_neg(factor);
  }

  Expr build() const {
    std::vector<Signed> parts;
    for (const auto& [value, factor] : terms()) {
      const Signed times = signed_constant(factor);
      parts.push_back(
          {times.value.is(1) ? value : verbatim(Op::kMul, {value, times.value}), times.negative});
    }
    if (parts.empty()) return builder_->integer(constant_);
    if (constant_ != 0) parts.push_back(signed_constant(constant_));
    const Signed sum = join_by_axis(parts, [](const Signed& part) { return part.value; }, join);
    return sum.negative ? verbatim(Op::kNeg, {sum.value}) : sum.value;
  }

 private:
  struct Signed {
    Expr value;
    bool negative = false;
  };

  Signed signed_constant(int64_t value) const {
    return {builder_->integer(value < 0 ? wrapping_neg(value) : value), value < 0};
  }

  static Signed join(Signed a, Signed b) {
    if (a.negative == b.negative) {
      if (a.value.is_constant()) std::swap(a, b);
      return {verbatim(Op::kAdd, {a.value, b.value}), a.negative};
    }
    if (a.negative) std::swap(a, b);
    return {verbatim(Op::kSub, {a.value, b.value})};
  }

  void add(Expr value, int64_t factor, int& budget) {
    const Op op = value.op();
    const bool may_split = budget-- > 0;
    if (op == Op::kConst) {
      constant_ = wrapping_add(constant_, wrapping_mul(value.node().integer, factor));
    } else if (op == Op::kDistance) {
      add_term(builder_->index(Op::kQuery), factor);
      add_term(builder_->index(Op::kKey), wrapping_neg(factor));
    } else if (may_split && op == Op::kNeg) {
      add(value.operand(0), wrapping_neg(factor), budget);
    } else if (may_split && (op == Op::kAdd || op == Op::kSub)) {
      add(value.operand(0), factor, budget);
      add(value.operand(1), op == Op::kAdd ? factor : wrapping_neg(factor), budget);
    } else if (may_split && op == Op::kMul && value.operand(1).is_constant()) {
      add(value.operand(0), wrapping_mul(factor, value.operand(1).node().integer), budget);
    } else {
      add_term(value, factor);
    }
  }

  void add_term(Expr value, int64_t factor) {
    const int64_t total = wrapping_add(take(value), factor);
    if (total != 0) factors_.emplace(value.id(), total);
  }

  Builder* builder_;
  int64_t constant_ = 0;
  std::map<NodeId, int64_t> factors_;  // Never zero.
};

LinearForm combine(Expr a, int64_t a_factor, Expr b, int64_t b_factor) {
  LinearForm form(a.builder());
  form.add(a, a_factor);
  form.add(b, b_factor);
  return form;
}

// Rewrites each min(a, b) or max(a, b) of both indices as b + min(a - b, 0) or the like. That pays
// only if the indices then cancel, as they do in max(q, k) - min(q, k).
LinearForm with_extremes_opened(LinearForm form) {
  for (const auto& [value, factor] : form.terms()) {
    const bool is_of_both = value.depends_on(kOnQuery) && value.depends_on(kOnKey);
    if (!is_extreme(value.op()) || !is_of_both) continue;
    const Expr a = value.operand(0);
    const Expr b = value.operand(1);
    if (!difference_fits(a.range(), b.range())) continue;
    LinearForm gap = combine(a, 1, b, -1);
    gap.find_distance();
    form.add(value, wrapping_neg(factor));
    form.add(b, factor);
    form.add(verbatim(value.op(), {gap.build(), a.builder().integer(0)}), factor);
  }
  return form;
}

LinearForm normal_form(Expr a, int64_t a_factor, Expr b, int64_t b_factor) {
  LinearForm form = combine(a, a_factor, b, b_factor);
  LinearForm opened = with_extremes_opened(form);
  opened.find_distance();
  if (!opened.depends_on(kOnQuery | kOnKey)) return opened;
  form.find_distance();
  return form;
}

}  // namespace

Expr linear_sum(Expr a, int64_t a_factor, Expr b, int64_t b_factor) {
  return normal_form(a, a_factor, b, b_factor).build();
}

Expr compare_ints(Op op, Expr a, Expr b) {
  if (!a.depends_on(kOnQuery | kOnKey) && !b.depends_on(kOnQuery | kOnKey)) {
    return verbatim(op, {a, b});
  }
  LinearForm rest = normal_form(a, 1, b, -1);
  if (rest.depends_on(kOnQuery | kOnKey)) return verbatim(op, {a, b});

  // a - b is factor * distance + rest. The distance goes on the side where its factor is positive.
  const Expr distance = a.builder().index(Op::kDistance);
  const int64_t factor = rest.take(distance);
  if (factor > 0) rest.negate();
  const Expr left = factor > 0 ? scaled(distance, factor) : rest.build();
  const Expr right = factor > 0 ? rest.build() : scaled(distance, wrapping_neg(factor));

  // The two differences agree modulo 2^64, so they are equal if both fit.
  const bool is_safe = is_equality(op) || (difference_fits(a.range(), b.range()) &&
                                           difference_fits(left.range(), right.range()));
  return is_safe ? verbatim(op, {left, right}) : verbatim(op, {a, b});
}

}  // namespace keel::attention
