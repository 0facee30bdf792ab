// An estimate of the work that a mask leaves, for a back end to choose the shape of its tiles by.
#pragma once

#include <optional>

#include "attention/compiler/program.h"

namespace keel::attention {

struct TileSize {
  int queries = 0;
  int keys = 0;
  int period = 1;  // 1 or the program's.
};

// The share of a long sequence's pairs that lie in tiles which range analysis cannot skip. It is
// unknown for a mask that reads a tensor.
std::optional<double> estimate_density(const Program& program, TileSize shape);

}  // namespace keel::attention
