#include "attention/compiler/scalar.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>

#include "base/error.h"

namespace keel::attention {
namespace {

int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return wrapping_neg(a);
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return a / b - (rounded_up ? 1 : 0);
}

int64_t mod(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) {
    if (base != 1 && base != -1) return 0;
    return exponent % 2 == 0 ? 1 : base;
  }
  int64_t result = 1;
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) result = wrapping_mul(result, base);
    base = wrapping_mul(base, base);
  }
  return result;
}

bool is_shift_count(int64_t count) { return count >= 0 && count < 64; }

int64_t evaluate_int(Op op, int64_t a, int64_t b) {
  switch (op) {
    case Op::kNeg:
      return wrapping_neg(a);
    case Op::kAbs:
      return a < 0 ? wrapping_neg(a) : a;
    case Op::kAdd:
      return wrapping_add(a, b);
    case Op::kSub:
      return wrapping_add(a, wrapping_neg(b));
    case Op::kMul:
      return wrapping_mul(a, b);
    case Op::kMin:
      return std::min(a, b);
    case Op::kMax:
      return std::max(a, b);
    case Op::kFloorDiv:
      return floor_div(a, b);
    case Op::kMod:
      return mod(a, b);
    case Op::kPow:
      return power(a, b);
    case Op::kNot:
      return ~a;
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kXor:
      return a ^ b;
    case Op::kShiftLeft:
      return is_shift_count(b) ? a << b : 0;
    case Op::kShiftRight:
      return a >> (is_shift_count(b) ? b : 63);
    default:
      fail("attention compiler: '{}' is not an operation on ints", name_of(op));
  }
}

template <std::floating_point Real>
Real mod(Real a, Real b) {
  const Real rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Not floor(a / b): that quotient can round up to a whole number, and then disagrees with `mod`.
template <std::floating_point Real>
Real floor_div(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = std::fmod(a, b);
  const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
  const Real nearly_whole = (a - rest) / b - static_cast<Real>(rounded_up);
  if (nearly_whole == 0) return std::copysign(Real{0}, a / b);
  const Real whole = std::floor(nearly_whole);
  return nearly_whole - whole > Real{0.5} ? whole + 1 : whole;
}

// To the nearest value of a binary format with subnormals and infinities, ties to even.
float round_to_format(float value, int fraction_bits, int max_exponent) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int exponent = std::max(std::ilogb(value), 1 - max_exponent);
  const double spacing = std::ldexp(1.0, exponent - fraction_bits);
  const double rounded = std::nearbyint(value / spacing) * spacing;
  if (std::abs(rounded) < std::ldexp(2.0, max_exponent)) return static_cast<float>(rounded);
  return std::copysign(std::numeric_limits<float>::infinity(), value);
}

template <std::floating_point Real>
Real evaluate_real(Op op, Real a, Real b) {
  switch (op) {
    case Op::kNeg:
      return -a;
    case Op::kAbs:
      return std::abs(a);
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kMin:
      return std::isnan(a) || a < b ? a : b;
    case Op::kMax:
      return std::isnan(a) || a > b ? a : b;
    case Op::kFloorDiv:
      return floor_div(a, b);
    case Op::kMod:
      return mod(a, b);
    case Op::kPow:
      return std::pow(a, b);
    case Op::kDiv:
      return a / b;
    case Op::kFmod:
      return std::fmod(a, b);
    case Op::kAtan2:
      return std::atan2(a, b);
    case Op::kFloor:
      return std::floor(a);
    case Op::kCeil:
      return std::ceil(a);
    case Op::kTrunc:
      return std::trunc(a);
    case Op::kRound:
      return std::nearbyint(a);
    case Op::kRoundToFloat16:
      return round_to_format(static_cast<float>(a), 10, 15);
    case Op::kRoundToBFloat16:
      return round_to_format(static_cast<float>(a), 7, 127);
    case Op::kSqrt:
      return std::sqrt(a);
    case Op::kExp:
      return std::exp(a);
    case Op::kExp2:
      return std::exp2(a);
    case Op::kExpm1:
      return std::expm1(a);
    case Op::kLog:
      return std::log(a);
    case Op::kLog2:
      return std::log2(a);
    case Op::kLog1p:
      return std::log1p(a);
    case Op::kSin:
      return std::sin(a);
    case Op::kCos:
      return std::cos(a);
    case Op::kTan:
      return std::tan(a);
    case Op::kAsin:
      return std::asin(a);
    case Op::kAcos:
      return std::acos(a);
    case Op::kAtan:
      return std::atan(a);
    case Op::kSinh:
      return std::sinh(a);
    case Op::kCosh:
      return std::cosh(a);
    case Op::kTanh:
      return std::tanh(a);
    case Op::kErf:
      return std::erf(a);
    case Op::kErfc:
      return std::erfc(a);
    case Op::kDetach:
      return a;
    default:
      fail("attention compiler: '{}' is not an operation on reals", name_of(op));
  }
}

template <typename T>
bool compare(Op op, T a, T b) {
  switch (op) {
    case Op::kLess:
      return a < b;
    case Op::kLessEqual:
      return a <= b;
    case Op::kEqual:
      return a == b;
    default:
      return a != b;
  }
}

int64_t saturate(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(value, -0x1p63));
}

Scalar convert(Type type, const Scalar& value) {
  const bool from_real = is_real(value.type);
  if (type == Type::kBool) return Scalar::of_bool(from_real ? value.real != 0 : value.integer != 0);
  if (type == Type::kInt) return Scalar::of_int(from_real ? saturate(value.real) : value.integer);
  if (from_real) return Scalar::of_real(type, value.real);
  // By way of a double, an int would round twice.
  return type == Type::kFloat ? Scalar::of_float(static_cast<float>(value.integer))
                              : Scalar::of_double(static_cast<double>(value.integer));
}

}  // namespace

bool is_normal(Type type, double value) {
  return type == Type::kFloat ? std::isnormal(static_cast<float>(value)) : std::isnormal(value);
}

Scalar evaluate(Op op, Type type, std::span<const Scalar> operands) {
  const Scalar& a = operands.front();
  const Scalar& b = operands.back();
  if (op == Op::kCast) return convert(type, a);
  if (op == Op::kSelect) return a.integer != 0 ? operands[1] : operands[2];
  if (is_comparison(op)) {
    return Scalar::of_bool(is_real(a.type) ? compare(op, a.real, b.real)
                                           : compare(op, a.integer, b.integer));
  }
  if (type == Type::kDouble) return Scalar::of_double(evaluate_real(op, a.real, b.real));
  if (type == Type::kFloat) {
    return Scalar::of_float(
        evaluate_real(op, static_cast<float>(a.real), static_cast<float>(b.real)));
  }
  const int64_t result = evaluate_int(op, a.integer, b.integer);
  return type == Type::kInt ? Scalar::of_int(result) : Scalar::of_bool((result & 1) != 0);
}

}  // namespace keel::attention
