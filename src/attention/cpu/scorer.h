// What both passes do first: walk a row of tiles, and compute the modified, masked scores of each.
#pragma once

#include <span>
#include <vector>

#include "attention/cpu/band.h"
#include "attention/cpu/block_classifier.h"
#include "attention/cpu/interpreter.h"
#include "attention/cpu/key_reader.h"
#include "attention/cpu/panel.h"
#include "attention/cpu/sequences.h"
#include "attention/problem.h"

namespace keel::attention::cpu {

// What the threads of a call share.
struct Plan {
  // `roots` is the score, or in the backward pass `backward_roots`.
  Plan(const Problem& problem, std::span<const NodeId> roots);

  // Of tiles, in one head of a sequence.
  int64_t rows(int64_t sequence) const { return ceil_div(sequences[sequence].queries, kTile); }

  // The tile of these queries against the first keys. Tiles start at their sequence's first token.
  Tile row_tile(int64_t sequence, int64_t head, int64_t row) const;

  Band band_of(const Sequence& sequence) const {
    return {problem.window, sequence.keys - sequence.queries};
  }

  TensorRows query_rows(const TensorView& tensor, const Tile& tile) const {
    return sequences[tile.batch].query_rows(tensor, tile);
  }
  float* query_entries(const TensorView& tensor, const Tile& tile) const {
    return sequences[tile.batch].query_entries(tensor, tile);
  }

  const Problem& problem;
  const Inputs& inputs;
  const Shape shape;
  const Kernels& kernels;
  const std::vector<Sequence> sequences;
  const MaskRoutines mask;
  const Routine modification;
};

class Scorer {
 public:
  explicit Scorer(const Plan& plan);

  void start_row(const Tile& row);

  // Moves to the row's next tile that may keep a pair. False if there is none.
  bool next_tile();

  // Computes the tile's scores, with -inf for masked pairs. The keys and the slopes are valid
  // after.
  Operand compute_scores();

  Matrix read_values() { return reader_.value_matrix(); }

  const Tile& tile() const { return tile_; }
  Matrix scaled_queries() const { return queries_.by_query(); }
  Matrix keys() const { return keys_; }
  Operand slopes() const { return modification_.result(1); }
  const Interpreter& modification() const { return modification_; }

 private:
  bool keeps_any(const KeptBlock& block);
  Operand masked(Operand scores, Operand keep);
  Operand inside_window(Operand scores);
  Operand without_evicted_keys(Operand scores);

  const Plan& plan_;
  BlockClassifier classifier_;
  Interpreter keep_;
  Interpreter modification_;
  KeyReader reader_;
  QueryPanels queries_;
  Panel masked_scores_;

  const Sequence* sequence_ = nullptr;
  Band band_;
  std::span<const KeptBlock> blocks_;  // Those of the row that are still to come.
  Tile tile_;
  bool needs_mask_ = false;
  Matrix keys_;
};

}  // namespace keel::attention::cpu
