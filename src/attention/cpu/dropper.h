// Dropout on one tile after another. Each thread has its own.
#pragma once

#include "attention/cpu/panel.h"
#include "attention/dropout.h"
#include "attention/problem.h"

namespace keel::attention::cpu {

// Does nothing in a call without dropout.
class Dropper {
 public:
  explicit Dropper(const Problem& problem);

  void move_to(const Tile& tile);

  // Zeroes the tile's dropped pairs and scales the rest.
  void apply(Matrix pairs) const;

 private:
  std::optional<DropoutRule> rule_;
  DropoutSeed seed_{};
  Panel factors_;
  int keys_ = 0;
};

}  // namespace keel::attention::cpu
