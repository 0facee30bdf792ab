// Runs a graph on one pair, or on one tile, the slow and obvious way.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/compiler/program.h"
#include "attention/compiler/scalar.h"
#include "tracer.h"

namespace keel::attention::compiler_test {

using Tables = std::array<std::vector<Scalar>, kCaptureCount>;

struct Pair {
  float score = 0;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;
  int64_t block_state = 0;
};

struct Bounds {
  Scalar lower;
  Scalar upper;
};

inline Scalar element(const std::vector<Scalar>& table, int64_t index) {
  const int64_t size = std::ssize(table);
  return table.at(std::clamp<int64_t>(index < 0 ? index + size : index, 0, size - 1));
}

// The value of every node. With no `bounds`, those that depend on the tile mean nothing.
inline std::vector<Scalar> run(std::span<const Node> nodes, const Tables& tables, const Pair& pair,
                               std::span<const Bounds> bounds = {}) {
  std::vector<Scalar> values;
  std::vector<Scalar> operands;
  const auto value_of = [&](const Node& node) -> Scalar {
    switch (node.op) {
      case Op::kConst:
        return Scalar::of_constant(node);
      case Op::kScore:
        return Scalar::of_float(pair.score);
      case Op::kBatch:
        return Scalar::of_int(pair.batch);
      case Op::kHead:
        return Scalar::of_int(pair.head);
      case Op::kQuery:
        return Scalar::of_int(pair.query);
      case Op::kKey:
        return Scalar::of_int(pair.key);
      case Op::kDistance:
        return Scalar::of_int(pair.query - pair.key);
      case Op::kBlockState:
        return Scalar::of_int(pair.block_state);
      case Op::kSize:
        return Scalar::of_int(std::ssize(tables.at(node.index)));
      case Op::kLower:
        return bounds.empty() ? Scalar{node.type} : bounds[node.index].lower;
      case Op::kUpper:
        return bounds.empty() ? Scalar{node.type} : bounds[node.index].upper;
      case Op::kLoad:
        return element(tables.at(node.index), operands[0].integer);
      default:
        return evaluate(node.op, node.type, operands);
    }
  };
  for (const Node& node : nodes) {
    operands.clear();
    for (const NodeId id : node.operands) operands.push_back(values[id]);
    values.push_back(value_of(node));
  }
  return values;
}

inline std::vector<Scalar> run(const Program& program, const Tables& tables, const Pair& pair) {
  return run(program.graph.nodes, tables, pair);
}

inline Bounds widened(const Bounds& bounds, const Scalar& value) {
  return {evaluate(Op::kMin, value.type, std::array{bounds.lower, value}),
          evaluate(Op::kMax, value.type, std::array{bounds.upper, value})};
}

// The value of every node, given the exact bounds over `pairs`, which share a batch and a head.
inline std::vector<Scalar> run_on_tile(const Program& program, const Tables& tables,
                                       std::span<const Pair> pairs) {
  std::vector<Bounds> bounds;
  for (const Pair& pair : pairs) {
    const std::vector<Scalar> values = run(program, tables, pair);
    for (size_t i = 0; i < program.bounded.size(); ++i) {
      const Scalar& value = values[program.bounded[i]];
      if (i == bounds.size()) bounds.push_back({value, value});
      bounds[i] = widened(bounds[i], value);
    }
  }
  return run(program.graph.nodes, tables, pairs.front(), bounds);
}

inline bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace keel::attention::compiler_test
