// The forward pass. A task is one row of tiles: kTile queries of one sequence and head, against
// that sequence's keys.
#include <algorithm>
#include <array>
#include <vector>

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
      std::copy_n(softmax_.max.begin(), row.queries,
                  plan_.query_entries(*outputs_.max_scores, row));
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
    kernels.multiply({.left = transposed(scorer_.read_values()),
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
    output_.write(plan_.query_rows(outputs_.output, row), 1);
  }

  void write_lse(const Tile& row) const {
    float* rounded = plan_.query_entries(outputs_.lse, row);
    float* residual = plan_.query_entries(outputs_.lse_residual, row);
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
  Panel weights_;
};

// Numbers the rows of tiles by sequence, then by head.
class RowList {
 public:
  explicit RowList(const Plan& plan) : plan_(plan), starts_{0} {
    for (int64_t sequence = 0; sequence < std::ssize(plan.sequences); ++sequence) {
      starts_.push_back(starts_.back() + plan.shape.heads * plan.rows(sequence));
    }
  }

  int64_t size() const { return starts_.back(); }

  // A head's last rows go first, since a causal mask makes them the longest.
  Tile operator[](int64_t number) const {
    const int64_t sequence = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
    const int64_t index = number - starts_[sequence];
    const int64_t rows = plan_.rows(sequence);
    return plan_.row_tile(sequence, index / rows, rows - 1 - index % rows);
  }

 private:
  const Plan& plan_;
  std::vector<int64_t> starts_;
};

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  const Plan plan(problem, std::array{problem.program->score});
  const RowList rows(plan);
  PerWorker<ForwardWorker> workers(context);
  parallel_for(context, rows.size(), [&](int64_t task, int worker) {
    workers.get(worker, plan, outputs).run(rows[task]);
  });
}

}  // namespace keel::attention::cpu
