// A graph under construction. It shares equal nodes, folds constants and tracks ranges.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "attention/compiler/graph.h"
#include "attention/compiler/program.h"
#include "attention/compiler/scalar.h"

namespace keel::attention {

class Builder;

// A handle to a node. Two handles are equal when they name the same node.
class Expr {
 public:
  Expr() = default;
  Expr(Builder& builder, NodeId id) : builder_(&builder), id_(id) {}

  Builder& builder() const { return *builder_; }
  NodeId id() const { return id_; }
  const Node& node() const;
  IntRange range() const;
  Dependence dependence() const;
  // Whether it reads the score or a trainable capture.
  bool is_active() const;

  Op op() const { return node().op; }
  Type type() const { return node().type; }
  Expr operand(size_t position) const { return {*builder_, node().operands[position]}; }
  std::vector<Expr> operands() const;
  Axis axis() const { return axis_of(dependence()); }
  bool depends_on(Dependence leaves) const { return (dependence() & leaves) != 0; }

  bool is_constant() const { return op() == Op::kConst; }
  // Whether this is a bool cast to a number.
  bool is_flag() const { return op() == Op::kCast && operand(0).type() == Type::kBool; }
  // Whether this is a real of one width cast to the other.
  bool is_resized() const {
    return op() == Op::kCast && is_real(type()) && is_real(operand(0).type());
  }
  // Whether this is a constant, of any type, with that value.
  bool is(double value) const;

  bool operator==(const Expr&) const = default;

 private:
  Builder* builder_ = nullptr;
  NodeId id_ = 0;
};

// As TrainableLoad.
struct LoadSlope {
  Expr load;
  Expr slope;
  int elements = 0;
  Expr element_slope = slope;
};

// As Program::any_kept and Program::all_kept.
struct TileTests {
  Expr any_kept;
  Expr all_kept;
};

// As Hazard.
struct Risk {
  Expr value;
  Expr size;

  bool operator==(const Risk&) const = default;
};

// The values that a Program names.
struct Roots {
  Expr keep;
  Expr score;
  Expr slope;
  Expr any_kept;
  Expr all_kept;
  std::vector<LoadSlope> trainable_loads{};
  int period = 1;
  TileTests periodic{any_kept, all_kept};
  std::vector<Risk> hazards{};
  Risk culprit{keep, keep};
};

class Builder {
 public:
  explicit Builder(Signature signature) : signature_(std::move(signature)) {}

  // Adds a node as it is, unless it exists or has only one possible value.
  Expr add(const Node& node);

  Expr constant(const Scalar& value);
  Expr boolean(bool value) { return constant(Scalar::of_bool(value)); }
  Expr integer(int64_t value) { return constant(Scalar::of_int(value)); }
  // One of kBatch .. kBlockState.
  Expr index(Op op) { return add({.op = op, .type = Type::kInt}); }
  // The kLower or kUpper of `value` over a tile.
  Expr bound(Op op, Expr value);

  const Signature& signature() const { return signature_; }
  bool is_trainable_load(const Node& node) const {
    return node.op == Op::kLoad && signature_.captures[node.index].trainable;
  }

  // What `roots` need, themselves included, operands first.
  std::vector<Expr> reachable(std::initializer_list<Expr> roots);

  // Copies out what the roots need, and no more.
  Program finish(const Roots& roots) const;

 private:
  friend class Expr;

  using Key = std::tuple<Op, Type, std::vector<NodeId>, int64_t, uint64_t, int, int>;

  struct Entry {
    Node node;
    Dependence dependence = 0;
    IntRange range;
    bool is_active = false;
  };

  Expr intern(const Node& node, IntRange range);
  Graph graph() const;

  Signature signature_;
  std::deque<Entry> entries_;  // A deque, so that a reference to a node outlives later additions.
  std::map<Key, NodeId> ids_;
  std::vector<NodeId> bounded_;
};

inline const Node& Expr::node() const { return builder_->entries_[id_].node; }
inline IntRange Expr::range() const { return builder_->entries_[id_].range; }
inline Dependence Expr::dependence() const { return builder_->entries_[id_].dependence; }
inline bool Expr::is_active() const { return builder_->entries_[id_].is_active; }

// A constant of the real type that `like` has.
inline Expr real_like(Expr like, double value) {
  return like.builder().constant(Scalar::of_real(like.type(), value));
}

// The node for any operation whose type follows from its operands: all but leaves, loads and casts.
Node node_for(Op op, std::initializer_list<Expr> operands);

// Adds that node without rewriting it.
inline Expr verbatim(Op op, std::initializer_list<Expr> operands) {
  return operands.begin()->builder().add(node_for(op, operands));
}

}  // namespace keel::attention
