// Vector forms of the graph's common operations. The interpreter evaluates the rest lane by lane.
#if defined(KEEL_ATTENTION_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_ATTENTION_ELEMENTWISE_INL_H
#undef KEEL_ATTENTION_ELEMENTWISE_INL_H
#else
#define KEEL_ATTENTION_ELEMENTWISE_INL_H
#endif

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "attention/cpu/kernels.h"
#include "attention/cpu/vector/functions-inl.h"
#include "base/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::attention::cpu::HWY_NAMESPACE {

inline int count_true(const Tile& tile, Operand bools) {
  Ints counts = hn::Zero(kInts);
  for (int column = 0; column < tile.queries; column += kLanes) {
    Ints sum = hn::Zero(kInts);
    for (int row = 0; row < tile.keys; ++row) {
      sum = hn::Add(sum, hn::LoadU(kInts, bools.at<int32_t>(row, column)));
    }
    const auto inside = hn::FirstN(kInts, std::min(+kLanes, tile.queries - column));
    counts = hn::Add(counts, hn::IfThenElseZero(inside, sum));
  }
  return sum_of_lanes(counts);
}

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

inline Elementwise find_elementwise(Op /*op*/, Lane /*operand*/, Lane /*result*/) {
  return nullptr;
}

#else

// Every vector has as many lanes as a full one of `Widest`.
template <typename Function, typename Widest, typename Result, typename... Operands,
          size_t... kIndex>
HWY_INLINE void map_vectors(const Call call, std::index_sequence<kIndex...> /*indices*/) {
  using Tag = hn::ScalableTag<Widest>;
  constexpr int kStep = static_cast<int>(hn::MaxLanes(Tag()));
  for (int row = 0; row < call.rows; ++row) {
    Result* result = static_cast<Result*>(call.result) + row * kTile;
    for (int column = 0; column < call.columns; column += kStep) {
      const auto values =
          Function()(hn::LoadU(hn::Rebind<Operands, Tag>(),
                               call.operands[kIndex].template at<Operands>(row, column))...);
      hn::StoreU(values, hn::Rebind<Result, Tag>(), result + column);
    }
  }
}

template <typename Function, typename Widest, typename Result, typename... Operands>
void run_vectors(const Call& call) {
  map_vectors<Function, Widest, Result, Operands...>(call, std::index_sequence_for<Operands...>());
}

template <typename Widest, typename Result, typename... Operands, typename Function>
Elementwise vectorise(Function /*stateless*/) {
  return run_vectors<Function, Widest, Result, Operands...>;
}

template <typename T, typename Function>
Elementwise unary(Function function) {
  return vectorise<T, T, T>(function);
}

template <typename T, typename Function>
Elementwise binary(Function function) {
  return vectorise<T, T, T, T>(function);
}

template <typename T, typename Function>
Elementwise comparison(Function function) {
  return vectorise<T, int32_t, T, T>(function);
}

// Lanes of any width, cut to their low 32 bits.
template <typename Vector>
HWY_INLINE auto to_int32(Vector values) {
  using Tag = hn::DFromV<Vector>;
  const hn::Rebind<int32_t, Tag> ints;
  if constexpr (sizeof(hn::TFromD<Tag>) == 4) {
    return hn::BitCast(ints, values);
  } else {
    const auto bits = hn::BitCast(hn::RebindToUnsigned<Tag>(), values);
    return hn::BitCast(ints, hn::TruncateTo(hn::Rebind<uint32_t, Tag>(), bits));
  }
}

template <typename T, typename Mask>
HWY_INLINE auto to_bools(Mask mask) {
  const hn::ScalableTag<T> tag;
  return hn::Neg(to_int32(hn::VecFromMask(tag, mask)));
}

template <typename T, typename Bools>
HWY_INLINE auto is_false(Bools bools) {
  const hn::ScalableTag<T> tag;
  if constexpr (sizeof(T) == 4) {
    return hn::RebindMask(tag, hn::Eq(bools, hn::Zero(kInts)));
  } else {
    return hn::Eq(hn::PromoteTo(tag, bools), hn::Zero(tag));
  }
}

template <typename Vector>
HWY_INLINE Vector unless_nan(Vector a, Vector b, Vector result) {
  if constexpr (std::is_floating_point_v<hn::TFromV<Vector> >) {
    return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), hn::Add(a, b), result);
  } else {
    return result;
  }
}

template <typename T>
Elementwise find_arithmetic(Op op) {
  using V = hn::Vec<hn::ScalableTag<T> >;
  switch (op) {
    case Op::kNeg:
      return unary<T>([](V a) HWY_ATTR { return hn::Neg(a); });
    case Op::kAbs:
      return unary<T>([](V a) HWY_ATTR { return hn::Abs(a); });
    case Op::kAdd:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Add(a, b); });
    case Op::kSub:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Sub(a, b); });
    case Op::kMul:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Mul(a, b); });
    case Op::kMin:
      return binary<T>([](V a, V b) HWY_ATTR { return unless_nan(a, b, hn::Min(a, b)); });
    case Op::kMax:
      return binary<T>([](V a, V b) HWY_ATTR { return unless_nan(a, b, hn::Max(a, b)); });
    case Op::kLess:
      return comparison<T>([](V a, V b) HWY_ATTR { return to_bools<T>(hn::Lt(a, b)); });
    case Op::kLessEqual:
      return comparison<T>(
          [](V a, V b) HWY_ATTR { return to_bools<T>(hn::Or(hn::Lt(a, b), hn::Eq(a, b))); });
    case Op::kEqual:
      return comparison<T>([](V a, V b) HWY_ATTR { return to_bools<T>(hn::Eq(a, b)); });
    case Op::kNotEqual:  // Ne is false for NaN in some versions.
      return comparison<T>([](V a, V b) HWY_ATTR { return to_bools<T>(hn::Not(hn::Eq(a, b))); });
    case Op::kSelect:
      return vectorise<T, T, int32_t, T, T>([](auto condition, V a, V b) HWY_ATTR {
        return hn::IfThenElse(is_false<T>(condition), b, a);
      });
    default:
      return nullptr;
  }
}

template <typename T>
Elementwise find_bitwise(Op op) {
  using V = hn::Vec<hn::ScalableTag<T> >;
  switch (op) {
    case Op::kNot:
      return unary<T>([](V a) HWY_ATTR { return hn::Not(a); });
    case Op::kAnd:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::And(a, b); });
    case Op::kOr:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Or(a, b); });
    case Op::kXor:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Xor(a, b); });
    default:
      return find_arithmetic<T>(op);
  }
}

// A double's quotient of two int32 is never rounded across an integer.
template <bool kRemainder>
Elementwise floor_division() {
  return vectorise<double, int32_t, int32_t, int32_t>([](auto a, auto b) HWY_ATTR {
    const hn::ScalableTag<double> doubles;
    const auto dividend = hn::PromoteTo(doubles, a);
    const auto divisor = hn::PromoteTo(doubles, b);
    const auto quotient = hn::Floor(hn::Div(dividend, divisor));
    const auto result = kRemainder ? hn::NegMulAdd(quotient, divisor, dividend) : quotient;
    return hn::DemoteTo(hn::DFromV<decltype(a)>(),
                        hn::IfThenZeroElse(hn::Eq(divisor, hn::Zero(doubles)), result));
  });
}

HWY_INLINE hn::Mask<IntTag> shifts_all_out(Ints count) {
  return hn::Or(hn::Lt(count, hn::Zero(kInts)), hn::Gt(count, hn::Set(kInts, 31)));
}

inline Elementwise find_int32(Op op) {
  switch (op) {
    case Op::kFloorDiv:
      return floor_division<false>();
    case Op::kMod:
      return floor_division<true>();
    case Op::kShiftLeft:
      return binary<int32_t>([](Ints a, Ints count) HWY_ATTR {
        return hn::IfThenZeroElse(shifts_all_out(count),
                                  hn::Shl(a, hn::And(count, hn::Set(kInts, 31))));
      });
    case Op::kShiftRight:
      return binary<int32_t>([](Ints a, Ints count) HWY_ATTR {
        return hn::Shr(a, hn::IfThenElse(shifts_all_out(count), hn::Set(kInts, 31), count));
      });
    default:
      return find_bitwise<int32_t>(op);
  }
}

template <typename Half>
Elementwise round_through() {
  return unary<float>([](Floats x) HWY_ATTR {
    std::array<Half, kLanes> halves;
    store(x, halves.data());
    return load(halves.data());
  });
}

// The operations that round correctly.
template <typename T>
Elementwise find_real(Op op) {
  using V = hn::Vec<hn::ScalableTag<T> >;
  switch (op) {
    case Op::kDiv:
      return binary<T>([](V a, V b) HWY_ATTR { return hn::Div(a, b); });
    case Op::kSqrt:
      return unary<T>([](V x) HWY_ATTR { return hn::Sqrt(x); });
    case Op::kFloor:
      return unary<T>([](V x) HWY_ATTR { return hn::Floor(x); });
    case Op::kCeil:
      return unary<T>([](V x) HWY_ATTR { return hn::Ceil(x); });
    case Op::kTrunc:
      return unary<T>([](V x) HWY_ATTR { return hn::Trunc(x); });
    case Op::kRound:
      return unary<T>([](V x) HWY_ATTR { return hn::Round(x); });
    default:
      return find_arithmetic<T>(op);
  }
}

inline Elementwise find_float(Op op) {
  switch (op) {
    case Op::kRoundToFloat16:
      return round_through<Float16>();
    case Op::kRoundToBFloat16:
      return round_through<BFloat16>();
    case Op::kExp:
      return unary<float>([](Floats x) HWY_ATTR { return exp(x); });
    case Op::kExp2:
      return unary<float>([](Floats x) HWY_ATTR { return exp2(x); });
    case Op::kExpm1:
      return unary<float>([](Floats x) HWY_ATTR { return expm1(x); });
    case Op::kLog:
      return unary<float>([](Floats x) HWY_ATTR { return log(x); });
    case Op::kLog1p:
      return unary<float>([](Floats x) HWY_ATTR { return log1p(x); });
    case Op::kSin:
      return unary<float>([](Floats x) HWY_ATTR { return sin(x); });
    case Op::kCos:
      return unary<float>([](Floats x) HWY_ATTR { return cos(x); });
    case Op::kTanh:
      return unary<float>([](Floats x) HWY_ATTR { return tanh(x); });
    default:
      return find_real<float>(op);
  }
}

// Highway would take an int64 to a float by way of a double, which rounds twice.
template <typename From, typename To>
void convert_each(const Call& call) {
  const auto [results, operands, rows, columns] = call;
  for (int row = 0; row < rows; ++row) {
    To* result = static_cast<To*>(results) + row * kTile;
    for (int column = 0; column < columns; ++column) {
      result[column] = static_cast<To>(*operands[0].at<From>(row, column));
    }
  }
}

template <typename From>
Elementwise promote_to_double() {
  return vectorise<double, double, From>(
      [](auto a) HWY_ATTR { return hn::PromoteTo(hn::ScalableTag<double>(), a); });
}

inline Elementwise find_cast(Lane from, Lane to) {
  if (to == Lane::kDouble) {
    if (from == Lane::kInt64) return convert_each<int64_t, double>;
    return from == Lane::kInt32 ? promote_to_double<int32_t>() : promote_to_double<float>();
  }
  if (from == Lane::kDouble && to == Lane::kFloat) {
    return vectorise<double, float, double>([](auto a) HWY_ATTR {
      return hn::DemoteTo(hn::Rebind<float, hn::DFromV<decltype(a)> >(), a);
    });
  }
  if (from == Lane::kInt64 && to == Lane::kFloat) return convert_each<int64_t, float>;
  if (from == Lane::kInt32 && to == Lane::kFloat) {
    return vectorise<float, float, int32_t>([](Ints a)
                                                HWY_ATTR { return hn::ConvertTo(kFloats, a); });
  }
  if (from == Lane::kInt32 && to == Lane::kInt64) {
    return vectorise<int64_t, int64_t, int32_t>(
        [](auto a) HWY_ATTR { return hn::PromoteTo(hn::ScalableTag<int64_t>(), a); });
  }
  if (from == Lane::kInt64 && to == Lane::kInt32) {
    return vectorise<int64_t, int32_t, int64_t>([](auto a) HWY_ATTR { return to_int32(a); });
  }
  return nullptr;
}

inline Elementwise find_elementwise(Op op, Lane operand, Lane result) {
  if (op == Op::kCast) return find_cast(operand, result);
  if (operand == Lane::kFloat) return find_float(op);
  if (operand == Lane::kDouble) return find_real<double>(op);
  return operand == Lane::kInt32 ? find_int32(op) : find_bitwise<int64_t>(op);
}

#endif

}  // namespace keel::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
