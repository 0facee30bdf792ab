// Adds each tile's share to the gradients of the trainable captures. Each thread has its own.
#pragma once

#include <span>
#include <vector>

#include "attention/cpu/interpreter.h"
#include "attention/problem.h"

namespace keel::attention::cpu {

// The score and its slope, and then each load's two slopes followed by its indices.
std::vector<NodeId> backward_roots(const Program& program);

class CaptureGradients {
 public:
  // `is_shared` if other threads add to the same gradients.
  CaptureGradients(const Problem& problem, const Gradients& gradients, bool is_shared);

  // `modification` holds the tile's `backward_roots`.
  void add(const Tile& tile, const Interpreter& modification, Matrix weights,
           Matrix weight_gradients, const PerQuery& delta);

 private:
  struct Index {
    Operand values;
    Lane lane;
  };

  void weigh(const Tile& tile, Operand slopes, Matrix weights, Matrix weight_gradients,
             const PerQuery& delta);
  void sum(const Tile& tile, Axis axis, Operand factors);
  void scatter(const Tile& tile, Axis axis, const TensorView& gradient);
  int64_t offset_at(int row, int column, const TensorView& gradient) const;

  const Problem& problem_;
  const Gradients& gradients_;
  bool is_shared_;
  std::vector<Index> indices_;  // Of the load at hand.
  std::vector<float> terms_;    // What each pair adds through the load at hand.
  std::vector<double> sums_;    // Zeros between loads.
};

}  // namespace keel::attention::cpu
