// What the choice of tiles depends on in a program.
#pragma once

#include <memory>

#include "attention/compiler/program.h"

namespace keel::attention::sm90 {

struct Fit {
  bool is_periodic = false;
  bool halves_keys = false;
  bool is_plain = false;
  double density = 1;  // The share of the tiles that its mask keeps, or a guess at it.
};

// Estimated once for each program.
Fit fit_of(const std::shared_ptr<const Program>& program);

}  // namespace keel::attention::sm90
