// The backward pass.
//
// A row of tiles owns the gradient of its queries, and adds to those of the keys and values. A
// group is all the rows that share a batch and a key head. Its rows always add in the same order,
// so the result does not depend on the threads. With groups enough, a thread takes a whole group.
// Otherwise it takes a row, and follows the row ahead of it across the keys, a tile behind.
//
// Any tile may add to any element of a capture's gradient. Threads do so atomically, in no fixed
// order, so a deterministic pass with trainable captures uses one thread.
#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "attention/cpu/backend.h"
#include "attention/cpu/capture_gradients.h"
#include "attention/cpu/dropper.h"
#include "attention/cpu/scorer.h"
#include "attention/cpu/turn.h"
#include "base/cpu/denormals.h"
#include "base/cpu/per_worker.h"
#include "base/cpu/work.h"
#include "base/parallel.h"

namespace keel::attention::cpu {
namespace {

// With this many groups for each thread, an uneven last round wastes little.
constexpr int64_t kAmpleGroupsPerThread = 4;

struct Pass {
  const Plan& plan;
  const Outputs& saved;
  const Gradients& gradients;
  int threads;

  int64_t groups() const { return plan.shape.batch * plan.shape.key_heads; }
  int64_t rows_per_group() const { return plan.shape.group() * plan.grid.rows(); }

  // A head's last rows go first. Under a causal mask they are the longest, and under a sliding
  // window each then starts on keys that the row ahead does not need.
  Tile row_tile(int64_t group, int64_t index) const {
    const int64_t rows = plan.grid.rows();
    const int64_t head = group % plan.shape.key_heads * plan.shape.group() + index / rows;
    return plan.row_tile(group / plan.shape.key_heads, head, rows - 1 - index % rows);
  }
};

// The gradients of one group's keys and values, while its rows add to them.
struct GroupSums {
  explicit GroupSums(const Shape& shape)
      : key(shape.keys, shape.head_dim), value(shape.keys, shape.value_dim) {}

  void write(const Pass& pass, int64_t group) const {
    const Shape& shape = pass.plan.shape;
    if (shape.keys == 0) return;
    const auto rows = [&](const TensorView& tensor) {
      return rows_of(tensor, group / shape.key_heads, group % shape.key_heads, 0, shape.keys);
    };
    pass.plan.kernels.write_rows(key.matrix(), 1, rows(pass.gradients.key));
    pass.plan.kernels.write_rows(value.matrix(), 1, rows(pass.gradients.value));
  }

  Panel key;
  Panel value;
};

class BackwardWorker {
 public:
  explicit BackwardWorker(const Pass& pass)
      : pass_(pass),
        shape_(pass.plan.shape),
        kernels_(pass.plan.kernels),
        scorer_(pass.plan),
        dropper_(pass.plan.problem),
        captures_(pass.plan.problem, pass.gradients, pass.threads > 1),
        output_(shape_.value_dim, kernels_),
        output_gradient_(shape_.value_dim, kernels_),
        query_gradient_(shape_.head_dim, kernels_),
        value_copy_(kTile, shape_.value_dim),
        weights_(kTile, kTile),
        score_gradients_(kTile, kTile) {}

  // `turn` is null if no other thread adds to `sums`.
  void run(const Tile& row, const GroupSums& sums, Turn* turn) {
    read_saved(row);
    query_gradient_.clear();
    scorer_.start_row(row);
    while (scorer_.next_tile()) {
      const Tile& tile = scorer_.tile();
      const auto column = static_cast<int32_t>(tile.first_key / kTile);
      const FlushDenormals flush;
      if (turn != nullptr) turn->pass(column);
      if (!differentiate_scores(tile)) continue;
      add_to_queries(tile);
      if (turn != nullptr) turn->wait_for(column + 1);
      add_to_keys_and_values(tile, sums);
    }
    query_gradient_.write(query_rows(pass_.gradients.query, row), pass_.plan.inputs.scale);
  }

 private:
  void read_saved(const Tile& row) {
    output_.read(query_rows(pass_.saved.output, row), 1);
    output_gradient_.read(query_rows(pass_.gradients.output, row), 1);
    // A query with one key then gets a delta that exactly cancels its weight's gradient.
    kernels_.dot_columns(output_.by_dimension(), output_gradient_.by_dimension(), shape_.value_dim,
                         softmax_.delta);
    if (const std::optional<TensorView>& lse = pass_.gradients.lse) {
      const float* entries = query_entries(*lse, row);
      for (int query = 0; query < row.queries; ++query) {
        softmax_.delta[query] -= entries[query * lse->strides[2]];
      }
    }
    softmax_.lse.fill(std::numeric_limits<float>::infinity());  // The padding gets no weight.
    std::copy_n(query_entries(pass_.saved.lse, row), row.queries, softmax_.lse.begin());
    std::copy_n(query_entries(pass_.saved.lse_residual, row), row.queries,
                softmax_.lse_residual.begin());
  }

  // False if the tile has no weight, and so no gradient.
  bool differentiate_scores(const Tile& tile) {
    float* weights = weights_.matrix().data;
    if (!kernels_.recompute_softmax(tile, scorer_.compute_scores(), softmax_, weights))
      return false;
    const Matrix values =
        borrow_or_read(scorer_.key_rows(pass_.plan.inputs.value), value_copy_, kernels_);
    kernels_.multiply_in_runs({.left = as_is(values),
                               .right = output_gradient_.by_dimension(),
                               .result = score_gradients_.matrix(),
                               .rows = tile.keys,
                               .columns = tile.queries,
                               .depth = shape_.value_dim});
    dropper_.move_to(tile);
    dropper_.apply(score_gradients_.matrix());
    captures_.add(tile, scorer_.modification(), weights_.matrix(), score_gradients_.matrix(),
                  softmax_.delta);
    kernels_.differentiate_softmax(tile, weights, scorer_.slopes(), softmax_,
                                   score_gradients_.matrix().data);
    dropper_.apply(weights_.matrix());
    return true;
  }

  void add_to_queries(const Tile& tile) {
    kernels_.multiply({.left = transposed(scorer_.keys()),
                       .right = score_gradients_.matrix(),
                       .result = query_gradient_.by_dimension(),
                       .rows = shape_.head_dim,
                       .columns = tile.queries,
                       .depth = tile.keys,
                       .accumulate = true});
  }

  void add_to_keys_and_values(const Tile& tile, const GroupSums& sums) {
    kernels_.multiply({.left = as_is(score_gradients_.matrix()),
                       .right = scorer_.scaled_queries(),
                       .result = sums.key.at(tile.first_key),
                       .rows = tile.keys,
                       .columns = shape_.head_dim,
                       .depth = tile.queries,
                       .accumulate = true});
    kernels_.multiply({.left = as_is(weights_.matrix()),
                       .right = output_gradient_.by_query(),
                       .result = sums.value.at(tile.first_key),
                       .rows = tile.keys,
                       .columns = shape_.value_dim,
                       .depth = tile.queries,
                       .accumulate = true});
  }

  SavedSoftmax softmax_{};
  const Pass& pass_;
  const Shape& shape_;
  const Kernels& kernels_;
  Scorer scorer_;
  Dropper dropper_;
  CaptureGradients captures_;
  QueryPanels output_;
  QueryPanels output_gradient_;
  QueryPanels query_gradient_;
  Panel value_copy_;
  Panel weights_;
  Panel score_gradients_;
};

void run_by_group(const Pass& pass, const Context& context) {
  PerWorker<BackwardWorker> workers(context);
  PerWorker<GroupSums> worker_sums(context);
  parallel_for(context, pass.groups(), [&](int64_t group, int worker) {
    GroupSums& sums = worker_sums.get(worker, pass.plan.shape);
    for (int64_t index = 0; index < pass.rows_per_group(); ++index) {
      workers.get(worker, pass).run(pass.row_tile(group, index), sums, nullptr);
    }
    sums.write(pass, group);
    sums.key.clear();
    sums.value.clear();
  });
}

void run_by_row(const Pass& pass, const Context& context) {
  const int64_t groups = pass.groups();
  std::vector<std::optional<GroupSums>> sums(groups);
  parallel_for(context, groups, [&](int64_t group, int) { sums[group].emplace(pass.plan.shape); });

  PerWorker<BackwardWorker> workers(context);
  std::vector<Progress> progress(groups * pass.rows_per_group());
  // Numbering the tasks as they start means that none waits for one that an error has cancelled.
  std::atomic<int64_t> started = 0;
  parallel_for(context, std::ssize(progress), [&](int64_t, int worker) {
    const int64_t task = started++;
    const int64_t group = task % groups;
    Turn turn(task < groups ? nullptr : &progress[task - groups], progress[task]);
    workers.get(worker, pass).run(pass.row_tile(group, task / groups), *sums[group], &turn);
  });

  parallel_for(context, groups, [&](int64_t group, int) { sums[group]->write(pass, group); });
}

}  // namespace

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  const Plan plan(problem, backward_roots(*problem.program));
  const bool is_serial = problem.deterministic && !problem.program->trainable_loads.empty();
  const int threads = is_serial ? 1 : thread_count(context);
  const Pass pass{plan, saved, gradients, threads};
  if (is_serial) {
    run_by_group(pass, Context{});
  } else if (pass.groups() % threads == 0 || pass.groups() >= kAmpleGroupsPerThread * threads) {
    run_by_group(pass, context);
  } else {
    run_by_row(pass, context);
  }
}

}  // namespace keel::attention::cpu
