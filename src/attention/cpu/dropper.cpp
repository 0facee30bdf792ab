#include "attention/cpu/dropper.h"

#include <array>

namespace keel::attention::cpu {
namespace {

static_assert(kTile % (2 * kDrawStep) == 0, "a draw must not span two tiles");

// The next position that is the first of its draw's two.
int next_draw(int position) {
  constexpr int kStep = kDrawStep;
  return (position + 1) % kStep == 0 ? position + 1 + kStep : position + 1;
}

}  // namespace

Dropper::Dropper(const Problem& problem)
    : rule_(problem.dropout), factors_(rule_ ? kTile : 0, kTile) {
  if (const std::optional<Dropout>& dropout = problem.inputs.dropout) {
    const auto* words = static_cast<const int64_t*>(dropout->seed.data);
    seed_ = {static_cast<unsigned>(words[0]), static_cast<unsigned>(words[1])};
  }
}

void Dropper::move_to(const Tile& tile) {
  if (!rule_) return;
  keys_ = tile.keys;
  const unsigned threshold = rule_->threshold;
  const std::array factor{0.0F, rule_->scale};  // A branch on a random bit would be mispredicted.
  const Matrix factors = factors_.matrix();
  for (int row = 0; row < tile.keys; row = next_draw(row)) {
    for (int column = 0; column < tile.queries; column = next_draw(column)) {
      const Draw draw =
          draw_for(seed_, tile.batch, tile.head, tile.first_query + column, tile.first_key + row);
      for (const unsigned key : {0U, kDrawStep}) {
        for (const unsigned query : {0U, kDrawStep}) {
          const bool kept = draw.words[word_of(query, key)] >= threshold;
          factors.row(row + key)[column + query] = factor[kept ? 1 : 0];
        }
      }
    }
  }
}

void Dropper::apply(Matrix pairs) const {
  for (int row = 0; row < keys_; ++row) {
    float* __restrict values = pairs.row(row);
    const float* __restrict factors = factors_.matrix().row(row);
    for (int column = 0; column < kTile; ++column) values[column] *= factors[column];
  }
}

}  // namespace keel::attention::cpu
