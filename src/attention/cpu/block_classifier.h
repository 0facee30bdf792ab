// Range analysis at run time: which blocks a mask surely empties, and which it surely leaves full.
//
// It judges long runs of a row's blocks first, and looks only into those that it cannot decide. So
// a row costs about as much as the blocks that it keeps, however many keys there are.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "attention/cpu/interpreter.h"
#include "attention/cpu/region_bounds.h"

namespace keel::attention::cpu {

// What the threads of a call share.
struct MaskRoutines {
  MaskRoutines(const Program& program, const Bindings& bindings, const Kernels& kernels);

  Routine keep;
  Routine verdicts;                  // any_kept and all_kept.
  std::deque<BoundedValue> bounded;  // One for each of Program::bounded.
};

// A block that may keep a pair. The pairs that overhang a length do not count.
struct KeptBlock {
  int64_t column = 0;
  bool is_full = false;  // Otherwise it is undecided.
};

class BlockClassifier {
 public:
  explicit BlockClassifier(const MaskRoutines& routines);

  // Those among `columns`, in ascending order. They are valid until the next call.
  std::span<const KeptBlock> kept_blocks(const BlockRow& row, IntRange columns);

 private:
  void search(IntRange columns);

  Interpreter verdicts_;
  std::vector<RegionBounds> values_;
  std::vector<TileBounds> bounds_;  // For each value, over each run.
  BlockRow row_;
  std::vector<KeptBlock> kept_;
};

}  // namespace keel::attention::cpu
