// The state of every block of a mask, for block masks and for `explain`.
#pragma once

#include "attention/problem.h"

namespace keel::attention::cpu {

struct ClassifyOptions {
  const BlockMask* block_mask = nullptr;  // If the program was compiled with one.
  bool exact = true;                      // Otherwise undecided blocks are partial.
  bool overhang_is_masked = true;         // A block that overhangs a length is then never full.
};

void classify(const MaskProblem& problem, const ClassifyOptions& options, const Context& context);

}  // namespace keel::attention::cpu
