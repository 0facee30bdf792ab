// Where a modification may be undefined: at an index outside its dimension, or at a zero int
// divisor.
//
// The kernels never trap on these, and never test for them either. The host rules most out from a
// call's sizes. For the rest there is an audit: a program whose mask keeps the pairs that fault.
#pragma once

#include <span>
#include <vector>

#include "attention/compiler/builder.h"

namespace keel::attention {

// The indices and divisors that `keep` and `score` need.
std::vector<Risk> hazards_of(Expr keep, Expr score);

// Whether any is computed from the score. Only the attention kernels can then run the audit.
bool are_on_score(std::span<const Risk> hazards);

struct Fault {
  Expr occurs;
  Risk culprit;
};

// Whether one of `suspects` decides if a pair is kept, or a kept pair's score. A value that the
// other side of a select, an and or an or discards is no fault.
Fault fault_of(Expr keep, Expr score, std::span<const Risk> suspects);

}  // namespace keel::attention
