#include "attention/compiler/int_range.h"

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>

#include "attention/compiler/scalar.h"
#include "keel/attention.h"

namespace keel::attention {
namespace {

// Holds any sum or product of two int64 values.
using Wide = __int128_t;

constexpr IntRange kFalse{0, 0};
constexpr IntRange kTrue{1, 1};
constexpr IntRange kAnyBool{0, 1};

IntRange hull(std::initializer_list<Wide> values) {
  const auto [lower, upper] = std::minmax(values);
  if (lower < kAnyInt.lower || upper > kAnyInt.upper) return kAnyInt;
  return {static_cast<int64_t>(lower), static_cast<int64_t>(upper)};
}

// For a function that is monotone in each argument while the other is fixed.
template <typename Function>
IntRange corners(IntRange a, IntRange b, Function function) {
  return hull({function(a.lower, b.lower), function(a.lower, b.upper), function(a.upper, b.lower),
               function(a.upper, b.upper)});
}

Wide magnitude(IntRange a) { return std::max(-Wide{a.lower}, Wide{a.upper}); }

template <typename T>
constexpr IntRange range_of() {
  return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
}

IntRange range_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8:
      return range_of<uint8_t>();
    case DType::kInt8:
      return range_of<int8_t>();
    case DType::kInt16:
      return range_of<int16_t>();
    case DType::kInt32:
      return range_of<int32_t>();
    default:
      return kAnyInt;
  }
}

IntRange abs_range(IntRange a) {
  return hull({std::max({Wide{0}, Wide{a.lower}, -Wide{a.upper}}), magnitude(a)});
}

IntRange floor_div_range(IntRange a, IntRange b) {
  if (b.lower > 0) {
    return corners(a, b, [](int64_t x, int64_t y) -> Wide {
      const std::array operands{Scalar::of_int(x), Scalar::of_int(y)};
      return evaluate(Op::kFloorDiv, Type::kInt, operands).integer;
    });
  }
  if (b.lower == 0) return hull({a.lower, 0, a.upper});
  return hull({-magnitude(a), magnitude(a)});
}

IntRange mod_range(IntRange a, IntRange b) {
  IntRange range{b.lower < 0 ? b.lower + 1 : 0, b.upper > 0 ? b.upper - 1 : 0};
  if (a.lower >= 0) range.upper = std::min(range.upper, a.upper);
  return range;
}

IntRange pow_range(IntRange base, IntRange exponent) {
  Wide bound = 1;
  for (int64_t step = 0; magnitude(base) > 1 && step < exponent.upper; ++step) {
    bound *= magnitude(base);
    if (bound > kAnyInt.upper) return kAnyInt;
  }
  return hull({base.lower >= 0 ? 0 : -bound, bound});
}

IntRange bitwise_range(Op op, IntRange a, IntRange b) {
  if (op == Op::kAnd && (a.lower >= 0 || b.lower >= 0)) {
    const auto limit = [](IntRange range) {
      return range.lower >= 0 ? range.upper : kAnyInt.upper;
    };
    return {0, std::min(limit(a), limit(b))};
  }
  // The result needs no more bits than the wider operand.
  const auto widest = static_cast<uint64_t>(std::max({a.upper, b.upper, ~a.lower, ~b.lower}));
  const Wide end = Wide{1} << std::bit_width(widest);
  return hull({a.lower >= 0 && b.lower >= 0 ? 0 : -end, end - 1});
}

IntRange shift_range(Op op, IntRange a, IntRange count) {
  // A count outside [0, 63] gives what a right shift by 63 does, and for a left shift, zero.
  const IntRange valid{std::clamp<int64_t>(count.lower, 0, 63),
                       std::clamp<int64_t>(count.upper, 0, 63)};
  if (op == Op::kShiftRight) {
    return corners(a, {valid.lower, count.lower < 0 ? 63 : valid.upper},
                   [](Wide x, int64_t bits) { return x >> bits; });
  }
  const IntRange range = corners(a, valid, [](Wide x, int64_t bits) { return x << bits; });
  return valid == count ? range : hull({range.lower, 0, range.upper});
}

IntRange comparison_range(Op op, IntRange a, IntRange b) {
  const auto decided = [](bool always, bool never) {
    if (always) return kTrue;
    return never ? kFalse : kAnyBool;
  };
  const bool apart = a.upper < b.lower || b.upper < a.lower;
  switch (op) {
    case Op::kLess:
      return decided(a.upper < b.lower, a.lower >= b.upper);
    case Op::kLessEqual:
      return decided(a.upper <= b.lower, a.lower > b.upper);
    case Op::kEqual:
      return decided(false, apart);
    default:
      return decided(apart, false);
  }
}

IntRange operation_range(Op op, IntRange a, IntRange b) {
  switch (op) {
    case Op::kCast:
      return a;
    case Op::kNeg:
      return hull({-Wide{a.lower}, -Wide{a.upper}});
    case Op::kAbs:
      return abs_range(a);
    case Op::kAdd:
      return corners(a, b, [](Wide x, Wide y) { return x + y; });
    case Op::kSub:
      return corners(a, b, [](Wide x, Wide y) { return x - y; });
    case Op::kMul:
      return corners(a, b, [](Wide x, Wide y) { return x * y; });
    case Op::kMin:
      return {std::min(a.lower, b.lower), std::min(a.upper, b.upper)};
    case Op::kMax:
      return {std::max(a.lower, b.lower), std::max(a.upper, b.upper)};
    case Op::kFloorDiv:
      return floor_div_range(a, b);
    case Op::kMod:
      return mod_range(a, b);
    case Op::kPow:
      return pow_range(a, b);
    case Op::kNot:
      return {~a.upper, ~a.lower};
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return bitwise_range(op, a, b);
    case Op::kShiftLeft:
    case Op::kShiftRight:
      return shift_range(op, a, b);
    default:
      return kAnyInt;
  }
}

}  // namespace

IntRange infer_range(const Node& node, std::span<const IntRange> operands,
                     const Signature& signature) {
  if (is_real(node.type)) return kAnyInt;
  if (node.op == Op::kConst) return {node.integer, node.integer};
  if (is_comparison(node.op)) return comparison_range(node.op, operands[0], operands[1]);
  if (node.type == Type::kBool) return kAnyBool;

  const int64_t last_index = (int64_t{1} << signature.index_bits) - 1;
  switch (node.op) {
    case Op::kBatch:
    case Op::kHead:
    case Op::kQuery:
    case Op::kKey:
      return {0, last_index};
    case Op::kDistance:
      return {-last_index, last_index};
    case Op::kBlockState:
      return {0, static_cast<int64_t>(BlockState::kFull)};
    case Op::kSize:
      return {0, signature.index_bits < 31 ? last_index : kAnyInt.upper};
    case Op::kElement:
      return {0, node.integer - 1};
    case Op::kSum: {  // It covers the partial sums too.
      const Wide length = operands[0].upper + 1;
      const auto [lower, upper] = operands[1];
      return hull({lower, upper, lower * length, upper * length});
    }
    case Op::kGreatest:
      return operands[1];
    case Op::kLoad:
      return range_of(signature.captures[node.index].dtype);
    case Op::kSelect:
      return hull({operands[1].lower, operands[1].upper, operands[2].lower, operands[2].upper});
    default:
      return operation_range(node.op, operands.front(), operands.back());
  }
}

bool difference_fits(IntRange a, IntRange b) {
  return Wide{a.lower} - b.upper >= kAnyInt.lower && Wide{a.upper} - b.lower <= kAnyInt.upper;
}

}  // namespace keel::attention
