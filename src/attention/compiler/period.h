// Masks that repeat. `k % 4 == 0` leaves no square of pairs empty, but a tile that takes every
// fourth query and key has a single remainder, and so is empty or full.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>

#include "attention/compiler/builder.h"

namespace keel::attention {

inline constexpr int kLongestPeriod = 8;  // The longest stride that TMA can take.

// What is known of a mask's ints over a tile that takes every `period`-th query and key.
class Congruences {
 public:
  Congruences(Expr keep, int period);

  // The least and greatest value of a remainder, if the period says anything about it.
  std::optional<std::pair<Expr, Expr>> bounds_of(Expr value) const;

  // A bool that is false on a tile where the residues of two values keep them from being equal.
  Expr may_be_equal(Expr a, Expr b) const;

  // How many of a remainder's values there are for each that the tile may hold. Otherwise 1.
  int64_t selectivity(Expr value) const;

 private:
  int64_t modulus_of(Expr value) const;

  int period_;
  // For each value, a divisor of the period that also divides its differences over the tile.
  std::unordered_map<NodeId, int64_t> moduli_;
  std::unordered_map<NodeId, Expr> at_corner_;
};

// The shortest period that says the most about the mask's remainders, or 1.
int period_of(Expr keep);

}  // namespace keel::attention
