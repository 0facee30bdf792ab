#include "attention/cpu/block_classifier.h"

#include <algorithm>
#include <array>
#include <bitset>

namespace keel::attention::cpu {

MaskRoutines::MaskRoutines(const Program& program, const Bindings& bindings, const Kernels& kernels)
    : keep(lower(program, std::array{program.keep}, bindings, kernels)),
      verdicts(lower(program, std::array{program.any_kept, program.all_kept}, bindings, kernels)) {
  for (const NodeId node : program.bounded) bounded.emplace_back(program, node, bindings, kernels);
}

BlockClassifier::BlockClassifier(const MaskRoutines& routines)
    : verdicts_(routines.verdicts), bounds_(routines.bounded.size()) {
  values_.reserve(routines.bounded.size());
  for (const BoundedValue& value : routines.bounded) values_.emplace_back(value);
}

std::span<const KeptBlock> BlockClassifier::kept_blocks(const BlockRow& row, IntRange columns) {
  row_ = row;
  kept_.clear();
  if (columns.lower > columns.upper) return kept_;
  for (RegionBounds& value : values_) value.move_to(row);
  search(columns);
  return kept_;
}

// Cuts the columns into runs, one for each of the interpreter's lanes, and judges them at once.
void BlockClassifier::search(IntRange columns) {
  const int64_t count = columns.upper - columns.lower + 1;
  int64_t run_length = 1;
  while (run_length * kTile < count) run_length *= kTile;
  const int64_t runs = ceil_div(count, run_length);
  const auto run_at = [&](int lane) {
    const int64_t first = columns.lower + lane * run_length;
    return IntRange{first, std::min(first + run_length - 1, columns.upper)};
  };

  const Grid& grid = row_.grid;
  for (int lane = 0; lane < runs; ++lane) {
    const auto [first, last] = run_at(lane);
    const IntRange keys{first * grid.key_block,
                        std::min((last + 1) * grid.key_block, grid.keys) - 1};
    for (size_t index = 0; index < values_.size(); ++index) {
      bounds_[index][lane] = values_[index].over(keys);
    }
  }
  verdicts_.move_to({.batch = row_.batch, .head = row_.head}, bounds_);
  // Copied, since searching a run overwrites the interpreter's results.
  std::bitset<kTile> any_kept;
  std::bitset<kTile> all_kept;
  for (int lane = 0; lane < runs; ++lane) {
    any_kept[lane] = *verdicts_.result(0).at<int32_t>(0, lane) != 0;
    all_kept[lane] = *verdicts_.result(1).at<int32_t>(0, lane) != 0;
  }

  for (int lane = 0; lane < runs; ++lane) {
    if (!any_kept[lane]) continue;
    const IntRange run = run_at(lane);
    if (!all_kept[lane] && run.lower < run.upper) {
      search(run);
      continue;
    }
    for (int64_t column = run.lower; column <= run.upper; ++column) {
      kept_.push_back({column, all_kept[lane]});
    }
  }
}

}  // namespace keel::attention::cpu
