#include "attention/cpu/scorer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace keel::attention::cpu {
namespace {

Bindings bindings_of(const Inputs& inputs) {
  return {inputs.modification.captures, inputs.block_mask ? &*inputs.block_mask : nullptr};
}

}  // namespace

Plan::Plan(const Problem& problem, std::span<const NodeId> roots)
    : problem(problem),
      inputs(problem.inputs),
      shape(problem.shape),
      kernels(best_kernels()),
      sequences(sequences_of(problem)),
      mask(*problem.program, bindings_of(inputs), kernels),
      modification(lower(*problem.program, roots, bindings_of(inputs), kernels)) {}

Tile Plan::row_tile(int64_t sequence, int64_t head, int64_t row) const {
  return {.batch = sequence,
          .head = head,
          .first_query = row * kTile,
          .queries = side_from(row * kTile, sequences[sequence].queries)};
}

Scorer::Scorer(const Plan& plan)
    : plan_(plan),
      classifier_(plan.mask),
      keep_(plan.mask.keep),
      modification_(plan.modification),
      reader_(plan.problem),
      queries_(plan.shape.head_dim, plan.kernels),
      masked_scores_(kTile, kTile) {}

void Scorer::start_row(const Tile& row) {
  tile_ = row;
  sequence_ = &plan_.sequences[row.batch];
  band_ = plan_.band_of(*sequence_);
  const Grid grid{sequence_->queries, sequence_->keys};
  blocks_ = classifier_.kept_blocks({grid, row.batch, row.head, row.first_query / kTile},
                                    band_.columns(row, sequence_->keys));
  queries_.read(plan_.query_rows(plan_.inputs.query, row), plan_.inputs.scale);
}

bool Scorer::next_tile() {
  while (!blocks_.empty()) {
    const KeptBlock block = blocks_.front();
    blocks_ = blocks_.subspan(1);
    tile_.first_key = block.column * kTile;
    tile_.keys = side_from(tile_.first_key, sequence_->keys);
    reader_.move_to(*sequence_, tile_);
    if (std::cmp_less(reader_.evicted().count(), tile_.keys) && keeps_any(block)) {
      modification_.move_to(tile_);
      return true;
    }
  }
  return false;
}

// The mask costs far less than the scores, so it settles what range analysis could not.
bool Scorer::keeps_any(const KeptBlock& block) {
  needs_mask_ = false;
  if (block.is_full) return true;
  keep_.move_to(tile_);
  const int kept = plan_.kernels.count_true(tile_, keep_.result(0));
  needs_mask_ = kept < tile_.queries * tile_.keys;
  return kept > 0;
}

Operand Scorer::compute_scores() {
  keys_ = reader_.key_matrix();
  plan_.kernels.multiply_in_runs({.left = as_is(keys_),
                                  .right = queries_.by_dimension(),
                                  .result = {modification_.scores(), kTile},
                                  .rows = tile_.keys,
                                  .columns = tile_.queries,
                                  .depth = plan_.shape.head_dim});
  modification_.finish();
  Operand scores = modification_.result(0);
  if (needs_mask_) scores = masked(scores, keep_.result(0));
  if (!band_.keeps_all(tile_)) scores = inside_window(scores);
  if (reader_.evicted().any()) scores = without_evicted_keys(scores);
  return scores;
}

Operand Scorer::masked(Operand scores, Operand keep) {
  float* result = masked_scores_.matrix().data;
  plan_.kernels.mask_scores(tile_, keep, scores, result);
  return {result};
}

Operand Scorer::inside_window(Operand scores) {
  std::array<int32_t, size_t{2} * kTile> by_distance{};
  const int64_t least = tile_.first_query - tile_.first_key - kDiagonal;
  for (int index = 0; index < 2 * kTile; ++index) {
    by_distance[index] = band_.keeps(least + index) ? 1 : 0;
  }
  return masked(scores, {.data = &by_distance[kDiagonal], .row_step = -1});
}

Operand Scorer::without_evicted_keys(Operand scores) {
  std::array<int32_t, size_t{kTile} * kMaxLanes> by_key{};
  for (ptrdiff_t key = 0; key < tile_.keys; ++key) {
    if (!reader_.evicted()[key]) std::fill_n(&by_key[key * kMaxLanes], kMaxLanes, 1);
  }
  return masked(scores, {.data = by_key.data(), .row_step = kMaxLanes, .column_mask = 0});
}

}  // namespace keel::attention::cpu
