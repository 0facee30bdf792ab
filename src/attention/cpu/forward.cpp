// The forward pass. A task is one row of tiles: kTile queries of one head, against every key.
#include <algorithm>
#include <array>

#include "attention/cpu/backend.h"
#include "attention/cpu/dropper.h"
#include "attention/cpu/lse.h"
#include "attention/cpu/scorer.h"
#include "base/cpu/denormals.h"
#include "base/cpu/per_worker.h"
#include "base/parallel.h"

namespace keel::attention::cpu {
namespace {

class ForwardWorker {
 public:
  ForwardWorker(const Plan& plan, const Outputs& outputs)
      : plan_(plan),
        outputs_(outputs),
        scorer_(plan),
        dropper_(plan.problem),
        output_(plan.shape.value_dim, plan.kernels),
        value_copy_(kTile, plan.shape.value_dim),
        weights_(kTile, kTile) {}

  void run(const Tile& row) {
    softmax_.max.fill(kMinusInfinity);
    softmax_.sum.fill(0);
    output_.clear();
    scorer_.start_row(row);
    while (scorer_.next_tile()) attend(scorer_.tile());
    write_output(row);
    write_lse(row);
    if (outputs_.max_scores) {
      std::copy_n(softmax_.max.begin(), row.queries, query_entries(*outputs_.max_scores, row));
    }
  }

 private:
  void attend(const Tile& tile) {
    const FlushDenormals flush;
    const Kernels& kernels = plan_.kernels;
    const Matrix weights = weights_.matrix();
    if (!kernels.advance_softmax(tile, scorer_.compute_scores(), softmax_, weights.data)) return;
    dropper_.move_to(tile);
    dropper_.apply(weights);
    const Matrix values =
        borrow_or_read(scorer_.key_rows(plan_.inputs.value), value_copy_, kernels);
    kernels.multiply({.left = transposed(values),
                      .right = weights,
                      .result = output_.by_dimension(),
                      .rows = plan_.shape.value_dim,
                      .columns = tile.queries,
                      .depth = tile.keys,
                      .accumulate = true,
                      .column_scale = softmax_.rescale.data()});
  }

  void write_output(const Tile& row) {
    plan_.kernels.normalise(softmax_, plan_.shape.value_dim, output_.by_dimension());
    output_.write(query_rows(outputs_.output, row), 1);
  }

  void write_lse(const Tile& row) const {
    float* rounded = query_entries(outputs_.lse, row);
    float* residual = query_entries(outputs_.lse_residual, row);
    for (int query = 0; query < row.queries; ++query) {
      const Lse lse = lse_of(softmax_.max[query], softmax_.sum[query]);
      rounded[query] = lse.rounded;
      residual[query] = lse.residual;
    }
  }

  RunningSoftmax softmax_{};
  const Plan& plan_;
  const Outputs& outputs_;
  Scorer scorer_;
  Dropper dropper_;
  QueryPanels output_;
  Panel value_copy_;
  Panel weights_;
};

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  const Plan plan(problem, std::array{problem.program->score});
  const int64_t heads = plan.shape.heads;
  const int64_t rows = plan.grid.rows();
  PerWorker<ForwardWorker> workers(context);
  parallel_for(context, plan.shape.batch * heads * rows, [&](int64_t task, int worker) {
    // The last rows go first, since a causal mask makes them the longest.
    const Tile row =
        plan.row_tile(task / rows / heads, task / rows % heads, rows - 1 - task % rows);
    workers.get(worker, plan, outputs).run(row);
  });
}

}  // namespace keel::attention::cpu
