#include "rnn/cpu/schedule.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/cpu/denormals.h"
#include "base/parallel.h"

namespace keel::rnn::cpu {
namespace {

// Enough rows for efficient products, and few enough for the gates to stay in the cache.
constexpr int64_t kWindowRows = 512;

// Eight of the product's register blocks.
constexpr int64_t kTileRows = 48;

// With fewer rows, a product waits for its weights and takes no less time.
constexpr int64_t kBusyRows = 6;

// About 20 microseconds, several times what it costs to wake threads and wait for them.
constexpr double kLeastParallelCost = 1 << 20;

}  // namespace

Timeline::Timeline(const Layer& layer, const Problem& problem)
    : steps_(problem.steps),
      batch_(problem.batch),
      reverse_(layer.reverse),
      batch_first_(layer.batch_first && steps_ > 1 && batch_ > 1),
      resets_(layer.resets ? static_cast<const uint8_t*>(layer.resets->data) : nullptr) {
  if (problem.padding == 0) return;
  starts_.resize(steps_ + 1);
  std::partial_sum(layer.batch_sizes.begin(), layer.batch_sizes.end(), starts_.begin() + 1);
}

Schedule::Schedule(const Problem& problem, const Context& context)
    : problem_(problem),
      context_(context),
      window_steps_(
          std::min(problem.steps, ceil_div(kWindowRows, std::max<int64_t>(problem.batch, 1)))) {}

int64_t Schedule::windows() const {
  return window_rows() == 0 ? 0 : ceil_div(problem_.steps, window_steps_);
}

Range Schedule::turns_of(int64_t window) const {
  return part_of(problem_.steps, window_steps_, window);
}

void Schedule::for_each(int64_t tasks, double cost,
                        const std::function<void(int64_t)>& body) const {
  const Context one_thread;
  parallel_for(cost < kLeastParallelCost ? one_thread : context_, tasks, [&](int64_t task, int) {
    const FlushDenormals flush;
    body(task);
  });
}

void Schedule::for_each_tile(int64_t rows, int64_t columns, int64_t depth,
                             const std::function<void(Tile)>& body) const {
  const int64_t down = ceil_div(rows, kTileRows);
  const double cost = static_cast<double>(std::max(rows, kBusyRows)) * columns * depth;
  for_each(down * ceil_div(columns, kTileColumns), cost, [&](int64_t task) {
    body({part_of(rows, kTileRows, task % down), part_of(columns, kTileColumns, task / down)});
  });
}

void Schedule::run_steps(const Timeline& timeline, Range turns, Order order,
                         const std::vector<Phase>& phases) const {
  const auto for_each_phase = [&](const auto& run) {
    for (int64_t i = 0; i < turns.count; ++i) {
      const int64_t turn = order == Order::kFirstToLast ? turns.first + i : turns.end() - 1 - i;
      for (const Phase& phase : phases) run(phase, turn);
    }
  };
  const int64_t batch =
      std::max(timeline.sequences_at(turns.first), timeline.sequences_at(turns.end() - 1));
  const int64_t threads = thread_count(context_);
  const int64_t weights = problem_.gates() * problem_.hidden * problem_.outputs;
  const double step_cost = static_cast<double>(std::max(batch, kBusyRows)) * weights;

  // A wide layer with few sequences: threads share the weights, and meet after each phase.
  if (threads > 1 && batch < 2 * kBusyRows * threads && step_cost >= kLeastParallelCost &&
      problem_.hidden / kTileColumns >= std::min(batch / kBusyRows, threads)) {
    for_each_phase([&](const Phase& phase, int64_t turn) {
      for_each_tile(timeline.sequences_at(turn), phase.columns, weights / phase.columns,
                    [&](Tile tile) { phase.run(turn, tile); });
    });
    return;
  }

  // Otherwise each thread takes some sequences through all the steps.
  const int64_t rows = ceil_div(batch, round_up(ceil_div(batch, kTileRows), threads));
  for_each(ceil_div(batch, rows), step_cost * turns.count, [&](int64_t task) {
    for_each_phase([&](const Phase& phase, int64_t turn) {
      const Tile tile =
          Tile{part_of(batch, rows, task), {0, phase.columns}}.above(timeline.sequences_at(turn));
      if (tile.rows.count > 0) phase.run(turn, tile);
    });
  });
}

}  // namespace keel::rnn::cpu
