#include "attention/cpu/scorer.h"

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
      grid{shape.queries, shape.keys},
      mask(*problem.program, bindings_of(inputs), kernels),
      modification(lower(*problem.program, roots, bindings_of(inputs), kernels)) {}

Tile Plan::row_tile(int64_t batch, int64_t head, int64_t row) const {
  return {.batch = batch,
          .head = head,
          .first_query = row * kTile,
          .queries = side_from(row * kTile, shape.queries)};
}

Scorer::Scorer(const Plan& plan)
    : plan_(plan),
      classifier_(plan.mask, plan.grid),
      keep_(plan.mask.keep),
      modification_(plan.modification),
      queries_(plan.shape.head_dim, plan.kernels),
      key_copy_(kTile, plan.shape.head_dim),
      masked_scores_(kTile, kTile) {}

void Scorer::start_row(const Tile& row) {
  tile_ = row;
  next_column_ = 0;
  verdicts_ = classifier_.classify_row(row.batch, row.head, row.first_query / kTile);
  queries_.read(query_rows(plan_.inputs.query, row), plan_.inputs.scale);
}

bool Scorer::next_tile() {
  while (next_column_ < std::ssize(verdicts_)) {
    tile_.first_key = next_column_ * kTile;
    tile_.keys = side_from(tile_.first_key, plan_.shape.keys);
    if (keeps_any(verdicts_[next_column_++])) {
      modification_.move_to(tile_);
      return true;
    }
  }
  return false;
}

// The mask costs far less than the scores, so it settles what range analysis could not.
bool Scorer::keeps_any(BlockState verdict) {
  needs_mask_ = false;
  if (verdict != BlockState::kPartial) return verdict == BlockState::kFull;
  keep_.move_to(tile_);
  const int kept = plan_.kernels.count_true(tile_, keep_.result(0));
  needs_mask_ = kept < tile_.queries * tile_.keys;
  return kept > 0;
}

Operand Scorer::compute_scores() {
  keys_ = borrow_or_read(key_rows(plan_.inputs.key), key_copy_, plan_.kernels);
  plan_.kernels.multiply_in_runs({.left = as_is(keys_),
                                  .right = queries_.by_dimension(),
                                  .result = {modification_.scores(), kTile},
                                  .rows = tile_.keys,
                                  .columns = tile_.queries,
                                  .depth = plan_.shape.head_dim});
  modification_.finish();
  if (!needs_mask_) return modification_.result(0);

  float* masked = masked_scores_.matrix().data;
  plan_.kernels.mask_scores(tile_, keep_.result(0), modification_.result(0), masked);
  return {masked};
}

TensorRows Scorer::key_rows(const TensorView& tensor) const {
  const int64_t key_head = tile_.head / plan_.shape.group();
  return rows_of(tensor, tile_.batch, key_head, tile_.first_key, tile_.keys);
}

}  // namespace keel::attention::cpu
