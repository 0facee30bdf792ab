// Range analysis: interval arithmetic on a mask, written into the graph for a back end to run.
#pragma once

#include "attention/compiler/builder.h"

namespace keel::attention {

// Over tiles that take every `period`-th query and key.
TileTests analyse_tiles(Expr keep, int period = 1);

}  // namespace keel::attention
