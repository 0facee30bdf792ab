// What both passes do first: walk a row of tiles, and compute the modified, masked scores of each.
#pragma once

#include <span>

#include "attention/cpu/block_classifier.h"
#include "attention/cpu/interpreter.h"
#include "attention/cpu/panel.h"
#include "attention/problem.h"

namespace keel::attention::cpu {

// What the threads of a call share.
struct Plan {
  // `roots` is the score, or in the backward pass `backward_roots`.
  Plan(const Problem& problem, std::span<const NodeId> roots);

  // The tile of these queries against the first keys.
  Tile row_tile(int64_t batch, int64_t head, int64_t row) const;

  const Problem& problem;
  const Inputs& inputs;
  const Shape shape;
  const Kernels& kernels;
  const Grid grid;
  const MaskRoutines mask;
  const Routine modification;
};

class Scorer {
 public:
  explicit Scorer(const Plan& plan);

  void start_row(const Tile& row);

  // Moves to the row's next tile that keeps a pair. False if there is none.
  bool next_tile();

  // Computes the tile's scores, with -inf for masked pairs. The keys and the slopes are valid
  // after.
  Operand compute_scores();

  const Tile& tile() const { return tile_; }
  Matrix scaled_queries() const { return queries_.by_query(); }
  Matrix keys() const { return keys_; }
  Operand slopes() const { return modification_.result(1); }
  const Interpreter& modification() const { return modification_; }

  // The tile's rows of the key or value tensor.
  TensorRows key_rows(const TensorView& tensor) const;

 private:
  bool keeps_any(BlockState verdict);

  const Plan& plan_;
  BlockClassifier classifier_;
  Interpreter keep_;
  Interpreter modification_;
  QueryPanels queries_;
  Panel key_copy_;
  Panel masked_scores_;

  std::span<const BlockState> verdicts_;  // For the row.
  int64_t next_column_ = 0;
  Tile tile_;
  bool needs_mask_ = false;
  Matrix keys_;
};

}  // namespace keel::attention::cpu
