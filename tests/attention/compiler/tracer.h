// Writes a modification's text from C++ expressions, as the Python tracer does from Python ones.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <string>
#include <string_view>

#include "attention/compiler/parse.h"
#include "attention/compiler/program.h"

namespace keel::attention::compiler_test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr int64_t kIntMin = std::numeric_limits<int64_t>::min();
inline constexpr int64_t kIntMax = std::numeric_limits<int64_t>::max();

// Every test program has these captures, each of one dimension.
enum Capture : uint8_t { kInt32s, kInt64s, kFloats, kBools, kDoubles, kCaptureCount };

inline Signature signature_with(int index_bits = 24, bool has_block_mask = false) {
  return {.captures = {{DType::kInt32, 1},
                       {DType::kInt64, 1},
                       {DType::kFloat32, 1},
                       {DType::kBool, 1},
                       {DType::kFloat64, 1}},
          .has_block_mask = has_block_mask,
          .index_bits = index_bits};
}

struct Lines {
  std::string text;
  int count = 0;
};

struct Value {
  Lines* lines = nullptr;
  int id = 0;
  Type type = Type::kInt;
};

inline Value append(Lines* lines, Op op, Type type, std::string_view arguments = "") {
  lines->text += fmt::format("{} {} {}\n", name_of(op), name_of(type), arguments);
  return {lines, lines->count++, type};
}

inline Value call(Op op, Type type, std::initializer_list<Value> operands) {
  std::string arguments;
  for (const Value& operand : operands) arguments += fmt::format("{} ", operand.id);
  return append(operands.begin()->lines, op, type, arguments);
}

// A number becomes a constant with the type of `like`.
inline Value lift(Value /*like*/, Value value) { return value; }
inline Value lift(Value like, auto number) {
  return append(like.lines, Op::kConst, like.type, fmt::to_string(number));
}

inline Value call(Op op, Value a) { return call(op, a.type, {a}); }
inline Value call(Op op, Value a, auto b) {
  return call(op, is_comparison(op) ? Type::kBool : a.type, {a, lift(a, b)});
}

inline Value operator-(Value a) { return call(Op::kNeg, a); }
inline Value operator~(Value a) { return call(Op::kNot, a); }
inline Value operator+(Value a, auto b) { return call(Op::kAdd, a, b); }
inline Value operator-(Value a, auto b) { return call(Op::kSub, a, b); }
inline Value operator*(Value a, auto b) { return call(Op::kMul, a, b); }
inline Value operator/(Value a, auto b) {
  return call(a.type == Type::kInt ? Op::kFloorDiv : Op::kDiv, a, b);
}
inline Value operator%(Value a, auto b) { return call(Op::kMod, a, b); }
inline Value operator&(Value a, auto b) { return call(Op::kAnd, a, b); }
inline Value operator|(Value a, auto b) { return call(Op::kOr, a, b); }
inline Value operator<(Value a, auto b) { return call(Op::kLess, a, b); }
inline Value operator<=(Value a, auto b) { return call(Op::kLessEqual, a, b); }
inline Value operator>(Value a, auto b) { return lift(a, b) < a; }
inline Value operator>=(Value a, auto b) { return lift(a, b) <= a; }
inline Value equal(Value a, auto b) { return call(Op::kEqual, a, b); }
inline Value abs(Value a) { return call(Op::kAbs, a); }
inline Value min(Value a, auto b) { return call(Op::kMin, a, b); }
inline Value max(Value a, auto b) { return call(Op::kMax, a, b); }
inline Value pow(Value a, auto b) { return call(Op::kPow, a, b); }
inline Value to_float(Value a) { return call(Op::kCast, Type::kFloat, {a}); }
inline Value to_double(Value a) { return call(Op::kCast, Type::kDouble, {a}); }
inline Value to_int(Value a) { return call(Op::kCast, Type::kInt, {a}); }
inline Value where(Value condition, Value a, auto b) {
  return call(Op::kSelect, a.type, {condition, a, lift(a, b)});
}

inline Value load(Capture capture, Value index) {
  const Type type = type_of(signature_with().captures[capture].dtype);
  return append(index.lines, Op::kLoad, type, fmt::format("{} {}", int{capture}, index.id));
}

struct Tracer {
  std::unique_ptr<Lines> lines = std::make_unique<Lines>();
  Value s = append(lines.get(), Op::kScore, Type::kFloat);
  Value b = append(lines.get(), Op::kBatch, Type::kInt);
  Value h = append(lines.get(), Op::kHead, Type::kInt);
  Value q = append(lines.get(), Op::kQuery, Type::kInt);
  Value k = append(lines.get(), Op::kKey, Type::kInt);
  Value always = append(lines.get(), Op::kConst, Type::kBool, "1");

  Value real(double number) const { return lift(s, number); }

  Value element(int length) const {
    return append(lines.get(), Op::kElement, Type::kInt, fmt::to_string(length));
  }

  // Of two rows of kFloats, which lie end to end.
  Value dot(Value row, Value other_row, int length) const {
    const Value i = element(length);
    const Value first = load(kFloats, row * length + i);
    const Value term = first * load(kFloats, other_row * length + i);
    return call(Op::kSum, Type::kFloat, {i, term});
  }

  std::string text(Value score, Value mask) const {
    return fmt::format("{}return {} {}", lines->text, score.id, mask.id);
  }

  // A float is compiled as the score, and a bool as the mask.
  Program compiled(Value value, const Signature& signature = signature_with()) const {
    return *compile(value.type == Type::kBool ? text(s, value) : text(value, always), signature);
  }
};

// One of the program's three formulas, as `to_string` prints it.
inline std::string formula(Program program, NodeId Program::* root) {
  const auto constant = static_cast<NodeId>(program.graph.nodes.size());
  program.graph.nodes.emplace_back();
  program.keep = program.*root;
  program.score = program.slope = constant;
  std::string text = to_string(program);
  constexpr std::string_view kFiller = "score = 0\nslope = 0\nkeep = ";
  return text.erase(text.find(kFiller), kFiller.size());
}

}  // namespace keel::attention::compiler_test
