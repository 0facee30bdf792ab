// The exact state of each block: range analysis first, then the pairs of the blocks it left open.
#include "attention/cpu/classify_blocks.h"

#include <algorithm>

#include "attention/cpu/backend.h"
#include "attention/cpu/block_classifier.h"
#include "base/cpu/per_worker.h"
#include "base/parallel.h"

namespace keel::attention::cpu {
namespace {

class ExactClassifier {
 public:
  ExactClassifier(const MaskRoutines& routines, const Grid& grid, const Kernels& kernels,
                  const ClassifyOptions& options)
      : grid_(grid),
        options_(options),
        kernels_(kernels),
        classifier_(routines),
        keep_(routines.keep) {}

  void classify_row(int64_t batch, int64_t head, int64_t row, BlockState* states) {
    std::fill_n(states, grid_.columns(), BlockState::kEmpty);
    for (const auto [column, is_full] :
         classifier_.kept_blocks({grid_, batch, head, row}, {0, grid_.columns() - 1})) {
      const Tile corner{batch, head, row * grid_.query_block, column * grid_.key_block};
      BlockState state = is_full ? BlockState::kFull : BlockState::kPartial;
      if (state == BlockState::kPartial && options_.exact) state = inspect(corner);
      if (state == BlockState::kFull && options_.overhang_is_masked && overhangs(corner)) {
        state = BlockState::kPartial;
      }
      states[column] = state;
    }
  }

 private:
  bool overhangs(const Tile& corner) const {
    return corner.first_query + grid_.query_block > grid_.queries ||
           corner.first_key + grid_.key_block > grid_.keys;
  }

  // Stops as soon as it has seen both a kept pair and a masked one.
  BlockState inspect(const Tile& corner) {
    const int64_t query_end = std::min(corner.first_query + grid_.query_block, grid_.queries);
    const int64_t key_end = std::min(corner.first_key + grid_.key_block, grid_.keys);
    bool any_kept = false;
    bool any_masked = false;
    for (int64_t query = corner.first_query; query < query_end; query += kTile) {
      for (int64_t key = corner.first_key; key < key_end; key += kTile) {
        const Tile tile{
            corner.batch,           corner.head, query, key, side_from(query, query_end),
            side_from(key, key_end)};
        keep_.move_to(tile);
        const int kept = kernels_.count_true(tile, keep_.result(0));
        any_kept |= kept > 0;
        any_masked |= kept < tile.queries * tile.keys;
        if (any_kept && any_masked) return BlockState::kPartial;
      }
    }
    return any_kept ? BlockState::kFull : BlockState::kEmpty;
  }

  const Grid grid_;
  const ClassifyOptions options_;
  const Kernels& kernels_;
  BlockClassifier classifier_;
  Interpreter keep_;
};

}  // namespace

void classify(const MaskProblem& problem, const ClassifyOptions& options, const Context& context) {
  const TensorView& states = problem.blocks.states;
  if (states.numel() == 0 || problem.queries == 0 || problem.keys == 0) return;

  const Kernels& kernels = best_kernels();
  const MaskRoutines routines(*problem.program,
                              {.captures = problem.mask.captures, .block_mask = options.block_mask},
                              kernels);
  const Grid grid{problem.queries, problem.keys, problem.blocks.query_block,
                  problem.blocks.key_block};
  const int64_t heads = states.sizes[1];
  const int64_t rows = grid.rows();
  PerWorker<ExactClassifier> classifiers(context);
  parallel_for(context, states.sizes[0] * heads * rows, [&](int64_t task, int worker) {
    classifiers.get(worker, routines, grid, kernels, options)
        .classify_row(task / rows / heads, task / rows % heads, task % rows,
                      static_cast<BlockState*>(states.data) + task * grid.columns());
  });
}

void classify_blocks(const MaskProblem& problem, const Context& context) {
  classify(problem, {}, context);
}

}  // namespace keel::attention::cpu
