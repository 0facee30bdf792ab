// What each operation means, on one value at a time.
#pragma once

#include <cstdint>
#include <span>

#include "attention/compiler/graph.h"

namespace keel::attention {

struct Scalar {
  Type type = Type::kInt;
  int64_t integer = 0;  // An int or a bool.
  double real = 0;      // Rounded to its type.

  static Scalar of_bool(bool value) { return {.type = Type::kBool, .integer = value ? 1 : 0}; }
  static Scalar of_int(int64_t value) { return {.type = Type::kInt, .integer = value}; }
  static Scalar of_float(float value) { return {.type = Type::kFloat, .real = value}; }
  static Scalar of_double(double value) { return {.type = Type::kDouble, .real = value}; }
  static Scalar of_real(Type type, double value) {
    return type == Type::kFloat ? of_float(static_cast<float>(value)) : of_double(value);
  }
  static Scalar of_constant(const Node& node) { return {node.type, node.integer, node.real}; }
};

// The result of any operation but a leaf or a load. `type` is the result's.
Scalar evaluate(Op op, Type type, std::span<const Scalar> operands);

// Whether `value`, rounded to a real type, is finite and has all of that type's precision.
bool is_normal(Type type, double value);

constexpr int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

constexpr int64_t wrapping_mul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

constexpr int64_t wrapping_neg(int64_t a) { return wrapping_mul(a, -1); }

}  // namespace keel::attention
