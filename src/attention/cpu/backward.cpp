// The backward pass.
//
// A row of tiles owns the gradient of its queries, and adds to those of the keys and values. A
// group is all the rows that share a sequence and a key head. Its rows always add in the same
// order, so the result does not depend on the threads. A thread takes a whole group if that is a
// small share of the work. Otherwise it takes a row, and follows the row ahead of it across the
// keys, a tile behind.
//
// Any tile may add to any element of a capture's gradient. Threads do so atomically, in no fixed
// order, so a deterministic pass with trainable captures uses one thread.
#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>
#include <span>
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

struct Group {
  int64_t sequence = 0;
  int64_t key_head = 0;
};

struct Pass {
  const Plan& plan;
  const Outputs& saved;
  const Gradients& gradients;
  int threads;

  int64_t keys(const Group& group) const { return plan.sequences[group.sequence].keys; }
  int64_t rows(const Group& group) const { return plan.shape.group() * plan.rows(group.sequence); }

  // A head's last rows go first. Under a causal mask they are the longest, and under a sliding
  // window each then starts on keys that the row ahead does not need.
  Tile row_tile(const Group& group, int64_t index) const {
    const int64_t rows = plan.rows(group.sequence);
    const int64_t head = group.key_head * plan.shape.group() + index / rows;
    return plan.row_tile(group.sequence, head, rows - 1 - index % rows);
  }
};

// The gradients of one group's keys and values, while its rows add to them.
struct GroupSums {
  GroupSums(const Shape& shape, int64_t most_keys)
      : key(most_keys + 1, shape.head_dim), value(most_keys + 1, shape.value_dim) {}

  // Also zeroes the sums for the next group.
  void write(const Pass& pass, const Group& group) const {
    const Sequence& sequence = pass.plan.sequences[group.sequence];
    const auto write_slots = [&](Matrix source, const TensorView& tensor, Range slots) {
      if (slots.count == 0) return;
      const int64_t first = sequence.first_key + slots.first;
      pass.plan.kernels.write_rows(
          source, 1, rows_of(tensor, sequence.batch, group.key_head, first, slots.count));
    };
    const auto write_sums = [&](Matrix sums, const TensorView& tensor) {
      write_slots(sums, tensor, {0, sequence.keys});
      // The row after the last key is zeros, and every unused slot gets it.
      write_slots({sums.row(sequence.keys), 0}, tensor,
                  {sequence.keys, sequence.key_slots - sequence.keys});
      std::fill_n(sums.data, sequence.keys * sums.stride, 0.0F);
    };
    write_sums(key.matrix(), pass.gradients.key);
    write_sums(value.matrix(), pass.gradients.value);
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
    query_gradient_.write(pass_.plan.query_rows(pass_.gradients.query, row),
                          pass_.plan.inputs.scale);
  }

 private:
  void read_saved(const Tile& row) {
    output_.read(pass_.plan.query_rows(pass_.saved.output, row), 1);
    output_gradient_.read(pass_.plan.query_rows(pass_.gradients.output, row), 1);
    // A query with one key then gets a delta that exactly cancels its weight's gradient.
    kernels_.dot_columns(output_.by_dimension(), output_gradient_.by_dimension(), shape_.value_dim,
                         softmax_.delta);
    if (const std::optional<TensorView>& lse = pass_.gradients.lse) {
      const float* entries = pass_.plan.query_entries(*lse, row);
      for (int query = 0; query < row.queries; ++query) {
        softmax_.delta[query] -= entries[query * lse->strides[2]];
      }
    }
    softmax_.lse.fill(std::numeric_limits<float>::infinity());  // The padding gets no weight.
    softmax_.lse_residual.fill(0);
    std::copy_n(pass_.plan.query_entries(pass_.saved.lse, row), row.queries, softmax_.lse.begin());
    std::copy_n(pass_.plan.query_entries(pass_.saved.lse_residual, row), row.queries,
                softmax_.lse_residual.begin());
  }

  // False if the tile has no weight, and so no gradient.
  bool differentiate_scores(const Tile& tile) {
    float* weights = weights_.matrix().data;
    if (!kernels_.recompute_softmax(tile, scorer_.compute_scores(), softmax_, weights))
      return false;
    kernels_.multiply_in_runs({.left = as_is(scorer_.read_values()),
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
  Panel weights_;
  Panel score_gradients_;
};

void run_by_group(const Pass& pass, std::span<const Group> groups, const Context& context) {
  int64_t most_keys = 0;
  for (const Group& group : groups) most_keys = std::max(most_keys, pass.keys(group));
  PerWorker<BackwardWorker> workers(context);
  PerWorker<GroupSums> worker_sums(context);
  parallel_for(context, std::ssize(groups), [&](int64_t task, int worker) {
    const Group& group = groups[task];
    const GroupSums& sums = worker_sums.get(worker, pass.plan.shape, most_keys);
    for (int64_t index = 0; index < pass.rows(group); ++index) {
      workers.get(worker, pass).run(pass.row_tile(group, index), sums, nullptr);
    }
    sums.write(pass, group);
  });
}

struct RowTask {
  int64_t group = 0;
  int64_t index = 0;
  int64_t ahead = -1;  // The task of the group's previous row, if it has one.
};

// The first row of each group, then the second, so that threads seldom wait for each other.
std::vector<RowTask> interleave_rows(const Pass& pass, std::span<const Group> groups) {
  std::vector<RowTask> tasks;
  for (int64_t group = 0; group < std::ssize(groups); ++group) {
    if (pass.rows(groups[group]) > 0) tasks.push_back({.group = group});
  }
  for (int64_t ahead = 0; ahead < std::ssize(tasks); ++ahead) {
    const RowTask next{tasks[ahead].group, tasks[ahead].index + 1, ahead};
    if (next.index < pass.rows(groups[next.group])) tasks.push_back(next);
  }
  return tasks;
}

void run_by_row(const Pass& pass, std::span<const Group> groups, const Context& context) {
  std::vector<std::optional<GroupSums>> sums(groups.size());
  parallel_for(context, std::ssize(groups), [&](int64_t group, int) {
    sums[group].emplace(pass.plan.shape, pass.keys(groups[group]));
  });

  const std::vector<RowTask> tasks = interleave_rows(pass, groups);
  PerWorker<BackwardWorker> workers(context);
  std::vector<Progress> progress(tasks.size());
  // Numbering the tasks as they start means that none waits for one that an error has cancelled.
  std::atomic<int64_t> started = 0;
  parallel_for(context, std::ssize(tasks), [&](int64_t, int worker) {
    const int64_t task = started++;
    const auto [group, index, ahead] = tasks[task];
    Turn turn(ahead < 0 ? nullptr : &progress[ahead], progress[task]);
    workers.get(worker, pass).run(pass.row_tile(groups[group], index), *sums[group], &turn);
  });

  parallel_for(context, std::ssize(groups),
               [&](int64_t group, int) { sums[group]->write(pass, groups[group]); });
}

struct Schedule {
  std::vector<Group> by_row;
  std::vector<Group> by_group;
};

Schedule schedule_of(const Pass& pass) {
  const Plan& plan = pass.plan;
  const auto pairs_of = [&](const Sequence& sequence) {
    return static_cast<double>(sequence.queries *
                               std::min(sequence.keys, plan.band_of(sequence).width()));
  };
  double total = 0;
  for (const Sequence& sequence : plan.sequences) {
    total += pairs_of(sequence) * static_cast<double>(plan.shape.key_heads);
  }
  // A dense call's groups are all alike, so whole rounds of them waste nothing.
  const bool divides_evenly =
      pass.threads == 1 ||
      (!plan.problem.is_packed() && plan.shape.batch * plan.shape.key_heads % pass.threads == 0);
  const auto ample_groups = static_cast<double>(kAmpleGroupsPerThread * pass.threads);

  Schedule schedule;
  for (int64_t sequence = 0; sequence < std::ssize(plan.sequences); ++sequence) {
    const bool is_small =
        divides_evenly || pairs_of(plan.sequences[sequence]) * ample_groups <= total;
    for (int64_t key_head = 0; key_head < plan.shape.key_heads; ++key_head) {
      (is_small ? schedule.by_group : schedule.by_row).push_back({sequence, key_head});
    }
  }
  return schedule;
}

}  // namespace

void backward(const Problem& problem, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  const Plan plan(problem, backward_roots(*problem.program));
  const bool is_serial = problem.deterministic && !problem.program->trainable_loads.empty();
  const Pass pass{plan, saved, gradients, is_serial ? 1 : thread_count(context)};
  const Schedule schedule = schedule_of(pass);
  if (!schedule.by_row.empty()) run_by_row(pass, schedule.by_row, context);
  run_by_group(pass, schedule.by_group, is_serial ? Context{} : context);
}

}  // namespace keel::attention::cpu
