// Builds expressions in their simplest form.
//
// A rewrite keeps the value, but for the sign of a zero and the rounding of a real power, and it
// keeps the derivative. Reals are never reassociated.
#pragma once

#include <initializer_list>

#include "attention/compiler/builder.h"

namespace keel::attention {

// The operands of `node` are simple already.
Expr simplify(Builder& builder, const Node& node);

inline Expr make(Op op, std::initializer_list<Expr> operands) {
  return simplify(operands.begin()->builder(), node_for(op, operands));
}

inline Expr cast(Type type, Expr a) {
  return simplify(a.builder(), {.op = Op::kCast, .type = type, .operands = {a.id()}});
}

inline Expr operator-(Expr a) { return make(Op::kNeg, {a}); }
inline Expr operator+(Expr a, Expr b) { return make(Op::kAdd, {a, b}); }
inline Expr operator-(Expr a, Expr b) { return make(Op::kSub, {a, b}); }
inline Expr operator*(Expr a, Expr b) { return make(Op::kMul, {a, b}); }
inline Expr operator/(Expr a, Expr b) { return make(Op::kDiv, {a, b}); }
inline Expr operator~(Expr a) { return make(Op::kNot, {a}); }
inline Expr operator&(Expr a, Expr b) { return make(Op::kAnd, {a, b}); }
inline Expr operator|(Expr a, Expr b) { return make(Op::kOr, {a, b}); }

inline Expr minimum(Expr a, Expr b) { return make(Op::kMin, {a, b}); }
inline Expr maximum(Expr a, Expr b) { return make(Op::kMax, {a, b}); }
inline Expr less(Expr a, Expr b) { return make(Op::kLess, {a, b}); }
inline Expr less_equal(Expr a, Expr b) { return make(Op::kLessEqual, {a, b}); }
inline Expr equal(Expr a, Expr b) { return make(Op::kEqual, {a, b}); }
inline Expr not_equal(Expr a, Expr b) { return make(Op::kNotEqual, {a, b}); }

inline Expr where(Expr condition, Expr a, Expr b) { return make(Op::kSelect, {condition, a, b}); }

// A zero of the type of `like`.
inline Expr zero_like(Expr like) { return like.builder().constant({.type = like.type()}); }

}  // namespace keel::attention
