// Seeded programs and inputs, rich in the values at which rewrites go wrong.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "evaluator.h"
#include "tracer.h"

namespace keel::attention::compiler_test {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int64_t below(int64_t end) { return static_cast<int64_t>(engine_() % end); }
  bool one_in(int64_t odds) { return below(odds) == 0; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  int64_t integer() {
    if (!one_in(6)) return below(13) - 4;
    return pick<int64_t>({64, 1 << 24, (1 << 24) + 1, INT32_MAX, INT32_MIN, int64_t{1} << 40,
                          int64_t{1} << 62, kIntMax - 2, kIntMax, kIntMin + 2, kIntMin});
  }

  double real() {
    if (!one_in(4)) return static_cast<double>(below(25) - 8) / 4;
    return pick({0.1, 1.7e9 + 1, 1e300, 3e38, -3e38, 1e-40, kInf, -kInf, -kInf, kNan});
  }

  Tables tables() {
    Tables tables;
    for (int i = 0; i < 16; ++i) {
      tables[kInt32s].push_back(Scalar::of_int(static_cast<int32_t>(integer())));
      tables[kInt64s].push_back(Scalar::of_int(integer()));
      tables[kFloats].push_back(Scalar::of_real(Type::kFloat, real()));
      tables[kDoubles].push_back(Scalar::of_double(real()));
      tables[kBools].push_back(Scalar::of_bool(one_in(2)));
    }
    return tables;
  }

  // Near the start or the end of what `bits` allow, and at least `room` short of the end.
  int64_t index(int bits, int64_t room = 0) {
    return one_in(5) ? (int64_t{1} << bits) - 1 - room - below(8) : below(12);
  }

  Pair pair(int bits) {
    return {static_cast<float>(real()), below(3), index(bits), index(bits), index(bits), below(3)};
  }

 private:
  std::mt19937_64 engine_;
};

// Float powers are left out, since their rewrites change the rounding.
class RandomProgram {
 public:
  RandomProgram(Dice& dice, const Tracer& tracer, bool may_read_score)
      : dice_(&dice), t_(&tracer), may_read_score_(may_read_score) {}

  Value any(Type type, int depth) {
    std::vector<Value>& earlier = earlier_.at(static_cast<size_t>(type));
    if (!earlier.empty() && dice_->one_in(8)) return earlier[dice_->below(std::ssize(earlier))];
    const Value value = depth == 0 || dice_->one_in(8) ? leaf(type) : operation(type, depth - 1);
    earlier.push_back(value);
    return value;
  }

  // A mask that tests a remainder.
  Value periodic(int depth) {
    const Value sum = any(Type::kInt, depth) * dice_->integer() + dice_->pick({t_->q, t_->k});
    const Value remainder =
        call(Op::kMod, dice_->one_in(3) ? abs(sum) : sum, dice_->pick({2, 3, 4, 6, 7, 8, 12, 16}));
    const Value test =
        call(dice_->pick({Op::kEqual, Op::kNotEqual, Op::kLess}), remainder, dice_->below(3));
    return call(dice_->pick({Op::kAnd, Op::kOr}), test, any(Type::kBool, depth));
  }

 private:
  Value leaf(Type type) {
    const Value index = dice_->pick({t_->q, t_->k, t_->q, t_->k, t_->q, t_->k, t_->h, t_->b});
    if (type == Type::kBool) {
      return dice_->one_in(4) ? lift(t_->always, dice_->below(2)) : load(kBools, index);
    }
    if (type == Type::kFloat) {
      if (may_read_score_ && dice_->one_in(3)) return t_->s;
      if (dice_->one_in(3)) return t_->real(dice_->real());
      return dice_->one_in(2) ? to_float(index) : load(kFloats, index);
    }
    if (type == Type::kDouble) {
      if (dice_->one_in(3)) return lift(to_double(index), dice_->real());
      return dice_->one_in(2) ? to_double(leaf(Type::kFloat)) : load(kDoubles, index);
    }
    if (dice_->one_in(30)) return append(index.lines, Op::kSize, Type::kInt, "0 0");
    if (dice_->one_in(5)) return load(dice_->pick({kInt32s, kInt64s}), index);
    return dice_->one_in(5) ? lift(index, dice_->integer()) : index;
  }

  Value binary(Op op, Type type, int depth) {
    const Value a = any(type, depth);
    if (type == Type::kBool || !dice_->one_in(3)) return call(op, a, any(type, depth));
    return type == Type::kInt ? call(op, a, dice_->integer()) : call(op, a, dice_->real());
  }

  Value operation(Type type, int depth) {
    if (dice_->one_in(is_real(type) ? 4 : 10)) {
      const Value condition = any(Type::kBool, depth);
      const Value a = any(type, depth);
      if (is_real(type) && dice_->one_in(2)) return where(condition, a, -kInf);
      return where(condition, a, any(type, depth));
    }
    if (dice_->one_in(8)) {
      return call(
          Op::kCast, type,
          {any(dice_->pick({Type::kBool, Type::kInt, Type::kFloat, Type::kDouble}), depth)});
    }
    if (type == Type::kBool) return bool_operation(depth);
    if (dice_->one_in(5)) return call(dice_->pick({Op::kNeg, Op::kAbs}), any(type, depth));
    if (!dice_->one_in(3)) {
      return binary(dice_->pick({Op::kAdd, Op::kSub, Op::kSub, Op::kMul, Op::kMin, Op::kMax}), type,
                    depth);
    }
    return type == Type::kInt ? int_operation(depth) : real_operation(type, depth);
  }

  Value bool_operation(int depth) {
    if (dice_->one_in(8)) return ~any(Type::kBool, depth);
    if (dice_->one_in(3)) {
      return binary(dice_->pick({Op::kAnd, Op::kOr, Op::kXor}), Type::kBool, depth);
    }
    return binary(dice_->pick({Op::kLess, Op::kLessEqual, Op::kEqual, Op::kNotEqual}),
                  dice_->pick({Type::kInt, Type::kInt, Type::kInt, Type::kFloat, Type::kDouble}),
                  depth);
  }

  Value int_operation(int depth) {
    if (dice_->one_in(10)) return ~any(Type::kInt, depth);
    if (dice_->one_in(10)) return load(kInt32s, any(Type::kInt, depth));
    return binary(dice_->pick({Op::kFloorDiv, Op::kFloorDiv, Op::kMod, Op::kPow, Op::kAnd, Op::kOr,
                               Op::kXor, Op::kShiftLeft, Op::kShiftRight}),
                  Type::kInt, depth);
  }

  Value real_operation(Type type, int depth) {
    if (dice_->one_in(2)) {
      return binary(dice_->pick({Op::kDiv, Op::kDiv, Op::kFloorDiv, Op::kMod, Op::kFmod}), type,
                    depth);
    }
    const int64_t first = static_cast<int64_t>(Op::kFloor);
    const int64_t count = static_cast<int64_t>(Op::kDetach) + 1 - first;
    const auto op = static_cast<Op>(first + dice_->below(count));
    const bool needs_float = is_among(op, Op::kRoundToFloat16, Op::kRoundToBFloat16);
    return call(Op::kCast, type, {call(op, any(needs_float ? Type::kFloat : type, depth))});
  }

  Dice* dice_;
  const Tracer* t_;
  bool may_read_score_;
  std::array<std::vector<Value>, 4> earlier_;
};

}  // namespace keel::attention::compiler_test
