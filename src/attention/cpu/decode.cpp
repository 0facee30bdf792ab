// A task is one split of the keys against one bundle: up to kBundleQueries queries of all the heads
// that share a key head, so that each key is read once. A second step merges a bundle's splits.
#include "attention/cpu/decode.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "attention/cpu/key_reader.h"
#include "attention/cpu/lse.h"
#include "attention/cpu/scorer.h"
#include "base/cpu/denormals.h"
#include "base/cpu/per_worker.h"
#include "base/fault.h"
#include "base/parallel.h"

namespace keel::attention::cpu {
namespace {

constexpr int64_t kBundleQueries = kMaxLanes;  // The interpreter's narrowest tile.

// Splits do not follow the number of threads, so neither does the rounding.
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kFewestKeysInSplit = 1024;

// Its rows are ordered by head, then by query.
struct Bundle {
  int64_t batch = 0;
  int64_t first_head = 0;
  int64_t first_query = 0;
  int64_t queries = 0;
};

// A negative position would index a captured tensor from its end.
void check_positions(const Problem& problem, std::span<const Sequence> sequences) {
  const Program& program = *problem.program;
  const auto& dependence = program.graph.dependence;
  if (((dependence[program.keep] | dependence[program.score]) & (kOnQuery | kOnDistance)) == 0) {
    return;
  }
  const int64_t first_with_keys = Band(problem.window, 0).first_query();
  for (const Sequence& sequence : sequences) {
    const int64_t position = std::max(sequence.first_position(problem), first_with_keys);
    if (sequence.keys > 0 && position < 0) {
      throw_fault({problem.op, device::FaultKind::kPosition, position});
    }
  }
}

// What the threads of a call share, with each task's results.
struct DecodePlan {
  explicit DecodePlan(const DecodeProblem& problem)
      : problem(problem),
        tiles(problem, std::array{problem.program->score}),
        bundles_per_head(ceil_div(problem.shape.queries, kBundleQueries)),
        bundles(problem.shape.batch * problem.shape.key_heads * bundles_per_head),
        splits(problem.splits != 0 ? problem.splits
                                   : std::clamp<int64_t>(problem.shape.keys / kFewestKeysInSplit, 1,
                                                         ceil_div(kEnoughTasks, bundles))),
        rows(problem.shape.group() * std::min(problem.shape.queries, kBundleQueries)),
        softmaxes(checked_product({bundles, splits, rows})),
        sums(std::ssize(softmaxes), problem.shape.value_dim) {}

  Bundle bundle(int64_t index) const {
    const int64_t slice = index / bundles_per_head;
    const int64_t first_query = index % bundles_per_head * kBundleQueries;
    return {.batch = slice / problem.shape.key_heads,
            .first_head = slice % problem.shape.key_heads * problem.shape.group(),
            .first_query = first_query,
            .queries = std::min(kBundleQueries, problem.shape.queries - first_query)};
  }

  const DecodeProblem& problem;
  const Plan tiles;
  const int64_t bundles_per_head;
  const int64_t bundles;
  const int64_t splits;
  const int64_t rows;                     // Of the largest bundle.
  std::vector<PartialSoftmax> softmaxes;  // [bundles, splits, rows]
  Panel sums;                             // The weighted values of each.
};

class DecodeWorker {
 public:
  explicit DecodeWorker(DecodePlan* plan)
      : plan_(*plan),
        problem_(plan->problem),
        program_(*problem_.program),
        reader_(problem_),
        band_(problem_.window, 0),
        classifier_(plan->tiles.mask),
        keep_(plan->tiles.mask.keep),
        modification_(plan->tiles.modification),
        queries_(plan->rows, problem_.shape.head_dim),
        scores_(plan->rows, kTile),
        rescale_(plan->rows) {}

  void run(int64_t task) {
    start_bundle(plan_.bundle(task / plan_.splits));
    if (tile_.queries == 0) return;
    // Dividing the tiles that are left keeps the splits even under a sliding window.
    list_visits();
    const int64_t split = task % plan_.splits;
    const int64_t count = std::ssize(visits_);
    for (int64_t i = count * split / plan_.splits; i < count * (split + 1) / plan_.splits; ++i) {
      tile_.first_key = visits_[i].column * kTile;
      tile_.keys = side_from(tile_.first_key, sequence().keys);
      attend(task * plan_.rows, !visits_[i].is_full);
    }
  }

 private:
  const Sequence& sequence() const { return plan_.tiles.sequences[bundle_.batch]; }

  void start_bundle(const Bundle& bundle) {
    bundle_ = bundle;
    const int64_t position = sequence().first_position(problem_) + bundle.first_query;
    padding_ = std::clamp<int64_t>(band_.first_query() - position, 0, bundle.queries);
    tile_ = {.batch = bundle.batch,
             .head = bundle.first_head,
             .first_query = position + padding_,
             .queries = static_cast<int>(bundle.queries - padding_)};
    for (int64_t head = 0; head < problem_.shape.group(); ++head) {
      plan_.tiles.kernels.read_rows(
          rows_of(problem_.inputs.query, bundle.batch, bundle.first_head + head, bundle.first_query,
                  bundle.queries),
          problem_.inputs.scale, queries_.at(head * bundle.queries));
    }
  }

  // The tiles that any of the bundle's heads and queries may keep. One is full if it is for all.
  void list_visits() {
    const bool per_head =
        (program_.graph.dependence[program_.keep] & (kOnHead | kOnBlockState)) != 0;
    const int64_t positions = sequence().first_position(problem_) + sequence().queries;
    const Grid grid{positions, sequence().keys};
    // Only a modification that reads no position meets a negative one, so any row stands for it.
    const auto row_of = [](int64_t position) { return std::max<int64_t>(position, 0) / kTile; };
    const IntRange rows{row_of(tile_.first_query), row_of(tile_.first_query + tile_.queries - 1)};
    const IntRange columns = band_.columns(tile_, sequence().keys);
    int64_t lists = 0;
    blocks_.clear();
    for (int64_t head = 0; head < (per_head ? problem_.shape.group() : 1); ++head) {
      for (int64_t row = rows.lower; row <= rows.upper; ++row, ++lists) {
        const auto kept =
            classifier_.kept_blocks({grid, tile_.batch, tile_.head + head, row}, columns);
        const auto added = blocks_.insert(blocks_.end(), kept.begin(), kept.end());
        std::ranges::inplace_merge(blocks_, added, {}, &KeptBlock::column);
      }
    }
    visits_.clear();
    int64_t full = 0;
    for (const KeptBlock& block : blocks_) {
      if (visits_.empty() || visits_.back().column != block.column) {
        visits_.push_back({.column = block.column});
        full = 0;
      }
      full += block.is_full ? 1 : 0;
      visits_.back().is_full = full == lists;
    }
  }

  void attend(int64_t first_result, bool needs_mask) {
    const int64_t rows = problem_.shape.group() * bundle_.queries;
    reader_.move_to(sequence(), tile_);
    kernels_.score(queries_.matrix(), rows, reader_.key_rows(), scores_.matrix());
    for (int64_t head = 0; head < problem_.shape.group(); ++head) {
      Tile tile = tile_;
      tile.head += head;
      const Matrix scores = scores_.at(head * bundle_.queries + padding_);
      if (program_.graph[program_.score].op != Op::kScore) modify(tile, scores);
      if (needs_mask) mask(tile, scores);
    }
    const FlushDenormals flush;
    const bool sees_all =
        padding_ == 0 && tile_.keys == kTile && reader_.evicted().none() && band_.keeps_all(tile_);
    for (int64_t row = 0; row < rows; ++row) {
      float* scores = scores_.matrix().row(row);
      if (!sees_all) hide_unseen(tile_.first_query - padding_ + row % bundle_.queries, scores);
      rescale_[row] = kernels_.weigh(scores, plan_.softmaxes[first_result + row]);
    }
    kernels_.accumulate(scores_.matrix(), rescale_.data(), rows, reader_.value_rows(),
                        plan_.sums.at(first_result));
  }

  // The keys that are past the length, evicted, or outside the window of the query at `position`.
  void hide_unseen(int64_t position, float* scores) const {
    for (int key = 0; key < kTile; ++key) {
      if (key >= tile_.keys || reader_.evicted()[key] ||
          !band_.keeps(position - (tile_.first_key + key))) {
        scores[key] = kMinusInfinity;
      }
    }
  }

  // The interpreter's tiles have a row for each key.
  void modify(const Tile& tile, Matrix scores) {
    modification_.move_to(tile);
    plan_.tiles.kernels.transpose(scores, tile.queries, tile.keys, {modification_.scores(), kTile});
    modification_.finish();
    const Operand modified = modification_.result(0);
    for (int query = 0; query < tile.queries; ++query) {
      for (int key = 0; key < tile.keys; ++key) {
        scores.row(query)[key] = *modified.at<float>(key, query);
      }
    }
  }

  void mask(const Tile& tile, Matrix scores) {
    keep_.move_to(tile);
    const Operand keep = keep_.result(0);
    for (int query = 0; query < tile.queries; ++query) {
      for (int key = 0; key < tile.keys; ++key) {
        if (*keep.at<int32_t>(key, query) == 0) scores.row(query)[key] = kMinusInfinity;
      }
    }
  }

  DecodePlan& plan_;
  const DecodeProblem& problem_;
  const Program& program_;
  const DecodeKernels& kernels_ = best_decode_kernels();
  KeyReader reader_;
  const Band band_;  // Over positions, so a query's own key has its number.
  BlockClassifier classifier_;
  Interpreter keep_;
  Interpreter modification_;
  Panel queries_;
  Panel scores_;
  std::vector<float> rescale_;
  std::vector<KeptBlock> blocks_;
  std::vector<KeptBlock> visits_;

  Bundle bundle_;
  int64_t padding_ = 0;  // The bundle's first queries, which the window leaves no key.
  Tile tile_;            // The others, at their positions, for the first head.
};

// Adds a row's other splits to its first, which is at `first`.
PartialSoftmax merge_splits(const DecodePlan& plan, int64_t first) {
  PartialSoftmax total;
  for (int64_t split = 0; split < plan.splits; ++split) {
    total.max = std::max(total.max, plan.softmaxes[first + split * plan.rows].max);
  }
  const float shift = total.max == kMinusInfinity ? 0 : total.max;
  float* merged = plan.sums.matrix().row(first);
  for (int64_t split = 0; split < plan.splits; ++split) {
    const PartialSoftmax& part = plan.softmaxes[first + split * plan.rows];
    const float* sums = plan.sums.matrix().row(first + split * plan.rows);
    const float weight = std::exp(part.max - shift);
    total.sum += weight * part.sum;
    for (int64_t column = 0; column < plan.problem.shape.value_dim; ++column) {
      merged[column] = weight * sums[column] + (split == 0 ? 0 : merged[column]);
    }
  }
  return total;
}

void write_bundle(const DecodePlan& plan, int64_t index, const Outputs& outputs) {
  const Bundle bundle = plan.bundle(index);
  for (int64_t row = 0; row < plan.problem.shape.group() * bundle.queries; ++row) {
    const int64_t first = index * plan.splits * plan.rows + row;
    const auto [max, sum] = merge_splits(plan, first);
    const Matrix merged = plan.sums.at(first);
    for (float& value : std::span(merged.data, plan.problem.shape.value_dim)) {
      value = sum == 0 ? 0 : value / sum;
    }
    const Tile query{.batch = bundle.batch,
                     .head = bundle.first_head + row / bundle.queries,
                     .first_query = bundle.first_query + row % bundle.queries,
                     .queries = 1};
    plan.tiles.kernels.write_rows(merged, 1, plan.tiles.query_rows(outputs.output, query));

    const Lse lse = lse_of(max, sum);
    *plan.tiles.query_entries(outputs.lse, query) = lse.rounded;
    if (outputs.lse_residual.data == nullptr) continue;
    *plan.tiles.query_entries(outputs.lse_residual, query) = lse.residual;
  }
}

}  // namespace

void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context) {
  DecodePlan plan(problem);
  check_positions(problem, plan.tiles.sequences);
  PerWorker<DecodeWorker> workers(context);
  parallel_for(context, plan.bundles * plan.splits,
               [&](int64_t task, int worker) { workers.get(worker, &plan).run(task); });
  parallel_for(context, plan.bundles,
               [&](int64_t bundle, int /*worker*/) { write_bundle(plan, bundle, outputs); });
}

}  // namespace keel::attention::cpu
