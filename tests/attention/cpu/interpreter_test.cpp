// The interpreter against the scalar meaning of each operation.
#include "attention/cpu/interpreter.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "base/each_target.h"
#include "base/host_tensor.h"

namespace keel::attention::cpu {
namespace {

using Floats = std::numeric_limits<float>;
using Ints = std::numeric_limits<int64_t>;
constexpr IntRange kWide{Ints::min(), Ints::max()};
constexpr IntRange kNarrow{INT32_MIN, INT32_MAX};

// A program put together node by node, so that no simplification takes an operation away.
class RawProgram {
 public:
  NodeId add(Node node, IntRange range = kWide) {
    Dependence dependence = 0;
    if (node.op == Op::kQuery) dependence = kOnQuery;
    if (node.op == Op::kKey) dependence = kOnKey;
    if (node.op == Op::kDistance) dependence = kOnDistance;
    for (const NodeId operand : node.operands) dependence |= program_.graph.dependence[operand];
    program_.graph.nodes.push_back(std::move(node));
    program_.graph.dependence.push_back(dependence);
    program_.ranges.push_back(range);
    return static_cast<NodeId>(program_.ranges.size()) - 1;
  }

  NodeId load(const HostTensor& tensor, Type type, std::vector<NodeId> indices,
              IntRange range = kWide) {
    captures_.push_back(tensor);
    return add({.op = Op::kLoad,
                .type = type,
                .operands = std::move(indices),
                .index = static_cast<int>(captures_.size()) - 1},
               range);
  }

  // Calls `check(query, key, value)` for each pair, and stops at the first failure.
  template <typename Check>
  void run(NodeId root, int64_t queries, int64_t keys, const Check& check) const {
    const std::vector<TensorView> views = views_of(captures_);
    const Routine routine = lower(program_, std::array{root}, {.captures = views}, best_kernels());
    Interpreter interpreter(routine);
    for (int64_t query = 0; query < queries; query += kTile) {
      for (int64_t key = 0; key < keys; key += kTile) {
        const Tile tile{0, 0, query, key, side_from(query, queries), side_from(key, keys)};
        interpreter.move_to(tile);
        for (int pair = 0; pair < tile.queries * tile.keys; ++pair) {
          const int row = pair / tile.queries;
          const int column = pair % tile.queries;
          check(query + column, key + row, interpreter.result_at(0, row, column));
          if (testing::Test::HasFatalFailure()) return;
        }
      }
    }
  }

 private:
  Program program_;
  std::vector<HostTensor> captures_;
};

struct Column {
  Type type;
  std::vector<Scalar> values;
  IntRange range = kWide;

  HostTensor tensor() const {
    constexpr std::array kDtypes{DType::kBool, DType::kInt64, DType::kFloat32, DType::kFloat64};
    HostTensor result(kDtypes.at(static_cast<size_t>(type)), {std::ssize(values)});
    for (int64_t index = 0; index < std::ssize(values); ++index) {
      if (type == Type::kFloat)
        result.element<float>(index) = static_cast<float>(values[index].real);
      if (type == Type::kDouble) result.element<double>(index) = values[index].real;
      if (type == Type::kInt) result.element<int64_t>(index) = values[index].integer;
      if (type == Type::kBool) result.element<bool>(index) = values[index].integer != 0;
    }
    return result;
  }
};

Column edge_floats() {
  Column column{Type::kFloat, {Scalar::of_float(Floats::quiet_NaN())}};
  for (const float value : {0.0F,          Floats::denorm_min(),
                            1e-40F,        Floats::min(),
                            0x1p-25F,      0x1.8p-24F,
                            1e-7F,         6.1e-5F,
                            0.1F,          0.49999997F,
                            0.5F,          1.0F,
                            0x1.002p0F,    0x1.01p0F,
                            0x1.03p0F,     1.5F,
                            1.5707964F,    2.5F,
                            3.0F,          3.1415927F,
                            7.0F,          20.0F,
                            87.5F,         88.7F,
                            89.0F,         104.0F,
                            127.9F,        150.0F,
                            38999.0F,      65519.0F,
                            65520.0F,      8388607.5F,
                            0x1p31F,       1e15F,
                            0x1p63F,       1e31F,
                            Floats::max(), Floats::infinity()}) {
    column.values.push_back(Scalar::of_float(value));
    column.values.push_back(Scalar::of_float(-value));
  }
  return column;
}

Column edge_doubles() {
  Column column{Type::kDouble, {}};
  for (const Scalar& value : edge_floats().values)
    column.values.push_back(Scalar::of_double(value.real));
  for (const double value : {5e-324, 0.1, 0.49999999999999994, 1.7e9 + 1, 0x1p52 - 0.5, 1e300}) {
    column.values.push_back(Scalar::of_double(value));
    column.values.push_back(Scalar::of_double(-value));
  }
  return column;
}

Column edge_ints(IntRange range) {
  Column column{Type::kInt, {}, range};
  for (const int64_t value : std::initializer_list<int64_t>{
           0, 1, 2, 3, 7, 30, 31, 32, 33, 63, 64, 1000, 46341, (1 << 24) + 1, INT32_MAX, 1LL << 32,
           (1LL << 60) + (1LL << 36) + 1, Ints::max()}) {
    if (value > range.upper) break;
    for (const int64_t near : {value, -value, ~value})
      column.values.push_back(Scalar::of_int(near));
  }
  return column;
}

Column bools() { return {Type::kBool, {Scalar::of_bool(false), Scalar::of_bool(true)}}; }

// Functions may differ from the C library's in their last bits. All else is exact.
int allowed_ulps(Op op) { return op > Op::kSqrt && op < Op::kDetach ? 4 : 0; }

testing::AssertionResult agrees(const Scalar& got, const Scalar& want, int ulps) {
  bool same = got.integer == want.integer;
  if (is_real(want.type)) {
    same = got.real == want.real || (std::isnan(got.real) && std::isnan(want.real));
  }
  if (want.type == Type::kFloat && std::isfinite(got.real) && std::isfinite(want.real)) {
    const auto bits = [](double x) {
      return int64_t{std::bit_cast<int32_t>(static_cast<float>(x))};
    };
    same = same || std::abs(bits(got.real) - bits(want.real)) <= ulps;
  }
  if (same) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got " << got.integer << "/" << got.real << ", not "
                                     << want.integer << "/" << want.real;
}

// The even operands vary with the query and the odd one with the key.
void expect_scalar_meaning(Op op, Type type, const std::vector<Column>& columns,
                           IntRange range = kWide) {
  RawProgram program;
  const std::array indices{program.add({.op = Op::kQuery}), program.add({.op = Op::kKey})};
  Node node{.op = op, .type = type};
  std::array<int64_t, 2> lengths{1, 1};
  for (size_t index = 0; index < columns.size(); ++index) {
    const Column& column = columns[index];
    node.operands.push_back(
        program.load(column.tensor(), column.type, {indices[index % 2]}, column.range));
    lengths[index % 2] = std::max(lengths[index % 2], std::ssize(column.values));
  }
  program.run(program.add(node, range), lengths[0], lengths[1],
              [&](int64_t query, int64_t key, const Scalar& got) {
                std::vector<Scalar> operands;
                for (const Column& column : columns) {
                  const int64_t index = operands.size() == 1 ? key : query;
                  operands.push_back(column.values[std::min(index, std::ssize(column.values) - 1)]);
                }
                const Scalar want = evaluate(op, type, operands);
                if (want.integer < range.lower || want.integer > range.upper) return;
                ASSERT_TRUE(agrees(got, want, allowed_ulps(op)))
                    << name_of(op) << " of " << operands.front().integer << "/"
                    << operands.front().real << " and " << operands.back().integer << "/"
                    << operands.back().real;
              });
}

std::vector<Op> ops_between(Op first, Op last) {
  std::vector<Op> ops;
  for (auto op = static_cast<int>(first); op <= static_cast<int>(last); ++op)
    ops.push_back(static_cast<Op>(op));
  return ops;
}

bool is_unary(Op op) {
  return op == Op::kNeg || op == Op::kAbs || op == Op::kNot || op >= Op::kFloor;
}

void expect_on_edges(Op op, const Column& column) {
  expect_scalar_meaning(op, is_comparison(op) ? Type::kBool : column.type,
                        std::vector(is_unary(op) ? 1 : 2, column), column.range);
}

KEEL_ON_EACH_TARGET(CpuInterpreter);

TEST_P(CpuInterpreter, FloatOperationsHoldOnEdgeValues) {
  for (const Op op : ops_between(Op::kNeg, Op::kPow)) expect_on_edges(op, edge_floats());
  for (const Op op : ops_between(Op::kLess, Op::kDetach)) expect_on_edges(op, edge_floats());
}

TEST_P(CpuInterpreter, DoubleOperationsAreExactOnEdgeValues) {
  for (const auto& [first, last] :
       {std::pair{Op::kNeg, Op::kPow}, {Op::kLess, Op::kRound}, {Op::kSqrt, Op::kDetach}}) {
    for (const Op op : ops_between(first, last)) expect_on_edges(op, edge_doubles());
  }
}

TEST_P(CpuInterpreter, FunctionsAreAccurateFromAMillionthToAMillion) {
  std::mt19937 random(2);
  std::uniform_real_distribution<float> exponent(-20, 20);
  Column column{Type::kFloat, {}};
  for (int index = 0; index < 20000; ++index) {
    column.values.push_back(
        Scalar::of_float(std::exp2(exponent(random)) * (index % 2 == 0 ? 1.0F : -1.0F)));
  }
  for (const Op op : ops_between(Op::kFloor, Op::kErfc)) expect_on_edges(op, column);
}

TEST_P(CpuInterpreter, BoundedFunctionsNeverPassOne) {
  std::vector<float> angles(100000);
  for (size_t index = 0; index < angles.size(); ++index)
    angles[index] = static_cast<float>(index) * 1e-4F;
  for (const Op op : {Op::kSin, Op::kCos, Op::kTanh}) {
    RawProgram program;
    const NodeId angle = program.load(HostTensor::of(DType::kFloat32, angles), Type::kFloat,
                                      {program.add({.op = Op::kQuery})});
    const NodeId root = program.add({.op = op, .type = Type::kFloat, .operands = {angle}});
    program.run(root, std::ssize(angles), 1,
                [](int64_t, int64_t, const Scalar& got) { ASSERT_LE(std::abs(got.real), 1); });
  }
}

TEST_P(CpuInterpreter, IntOperationsHoldOnEdgeValuesInBothWidths) {
  for (const IntRange range : {kNarrow, kWide}) {
    for (const Op op : ops_between(Op::kNeg, Op::kNotEqual)) {
      if (op != Op::kInside) expect_on_edges(op, edge_ints(range));
    }
  }
}

TEST_P(CpuInterpreter, NarrowOperandsMayGiveAWideResult) {
  for (const Op op : ops_between(Op::kAdd, Op::kPow)) {
    expect_scalar_meaning(op, Type::kInt, {edge_ints(kNarrow), edge_ints(kNarrow)}, kWide);
    expect_scalar_meaning(op, Type::kInt, {edge_ints(kWide), edge_ints(kNarrow)}, kNarrow);
  }
}

TEST_P(CpuInterpreter, BoolOperationsFollowTheirTruthTables) {
  for (const Op op : ops_between(Op::kNot, Op::kXor)) expect_on_edges(op, bools());
}

TEST_P(CpuInterpreter, CastsAndSelectsTakeEveryType) {
  for (const Column& column :
       {edge_floats(), edge_doubles(), edge_ints(kNarrow), edge_ints(kWide), bools()}) {
    for (const Type type : {Type::kBool, Type::kInt, Type::kFloat, Type::kDouble}) {
      if (type != column.type) expect_scalar_meaning(Op::kCast, type, {column});
    }
    expect_scalar_meaning(Op::kSelect, column.type, {bools(), column, column}, column.range);
  }
}

TEST_P(CpuInterpreter, LoadsWrapNegativeIndicesAndClampTheRest) {
  const HostTensor table(DType::kFloat32, {5, 9, 70}, true);
  for (int64_t index = 0; index < table.view().numel(); ++index)
    table.set(index, static_cast<float>(index));
  const Column rows = edge_ints(kWide);
  RawProgram program;
  const NodeId row = program.load(rows.tensor(), Type::kInt, {program.add({.op = Op::kQuery})});
  const NodeId root =
      program.load(table, Type::kFloat,
                   {row, program.add({.op = Op::kDistance}), program.add({.op = Op::kKey})});
  const auto inside = [](int64_t index, int64_t size) {
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size - 1);
  };
  program.run(
      root, std::ssize(rows.values), 140, [&](int64_t query, int64_t key, const Scalar& got) {
        ASSERT_EQ(got.real,
                  (inside(rows.values[query].integer, 5) * 9 + inside(query - key, 9)) * 70 +
                      inside(key, 70));
      });
}

TEST_P(CpuInterpreter, LoadsEveryDtype) {
  const auto expect_load = [](const HostTensor& tensor, const Scalar& want) {
    RawProgram program;
    const NodeId root = program.load(tensor, want.type, {program.add({.op = Op::kKey})});
    program.run(root, 1, 1,
                [&](int64_t, int64_t, const Scalar& got) { EXPECT_TRUE(agrees(got, want, 0)); });
  };
  expect_load(HostTensor::of<uint8_t>(DType::kBool, {2}), Scalar::of_bool(true));
  expect_load(HostTensor::of<uint8_t>(DType::kUInt8, {200}), Scalar::of_int(200));
  expect_load(HostTensor::of<int8_t>(DType::kInt8, {-3}), Scalar::of_int(-3));
  expect_load(HostTensor::of<int16_t>(DType::kInt16, {-300}), Scalar::of_int(-300));
  expect_load(HostTensor::of<int32_t>(DType::kInt32, {-70000}), Scalar::of_int(-70000));
  expect_load(HostTensor::of<uint16_t>(DType::kFloat16, {0x8001}), Scalar::of_float(-0x1p-24F));
  expect_load(HostTensor::of<uint16_t>(DType::kBFloat16, {0xC040}), Scalar::of_float(-3));
  expect_load(HostTensor::of<double>(DType::kFloat64, {0.1}), Scalar::of_double(0.1));
}

// Each row is one value, filling whole vectors and then a remainder.
TEST_P(CpuInterpreter, RowsRoundToSixteenBitsAsTheGraphDoes) {
  constexpr int kColumns = kMaxLanes + 1;
  for (const auto& [dtype, op] : {std::pair{DType::kFloat16, Op::kRoundToFloat16},
                                  {DType::kBFloat16, Op::kRoundToBFloat16}}) {
    for (const Scalar& value : edge_floats().values) {
      std::vector<float> floats(kColumns, static_cast<float>(value.real));
      std::vector<uint16_t> halves(kColumns);
      const TensorRows rows = single_row(halves.data(), dtype, kColumns, 1);
      best_kernels().write_rows({floats.data(), kColumns}, 1, rows);
      best_kernels().read_rows(rows, 1, {floats.data(), kColumns});
      for (const float got : floats) {
        ASSERT_TRUE(
            agrees(Scalar::of_float(got), evaluate(op, Type::kFloat, std::array{value}), 0));
      }
    }
  }
}

}  // namespace
}  // namespace keel::attention::cpu
