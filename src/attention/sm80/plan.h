// Which kernel serves a problem.
#pragma once

#include "attention/cuda/variant.h"
#include "attention/sm80/arguments.h"

namespace keel::attention::sm80 {

Variant plan(const Problem& problem, Pass pass);

}  // namespace keel::attention::sm80
