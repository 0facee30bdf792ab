// A task is one split of the keys against one bundle: up to kBundleQueries queries of all the heads
// that share a key head, so that each key is read once. A second step merges a bundle's splits.
#include "attention/cpu/decode.h"

#include <cmath>
#include <vector>

#include "attention/cpu/cache_reader.h"
#include "attention/cpu/lse.h"
#include "attention/cpu/scorer.h"
#include "base/cpu/denormals.h"
#include "base/cpu/per_worker.h"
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
        cache_(problem_),
        classifier_(plan->tiles.mask, {problem_.positions(), problem_.shape.keys}),
        keep_(plan->tiles.mask.keep),
        modification_(plan->tiles.modification),
        queries_(plan->rows, problem_.shape.head_dim),
        scores_(plan->rows, kTile),
        rescale_(plan->rows) {}

  void run(int64_t task) {
    const int64_t length = start_bundle(plan_.bundle(task / plan_.splits));
    if (tile_.queries == 0) return;
    // Dividing the tiles that are left keeps the splits even under a sliding window.
    list_visits(length);
    const int64_t split = task % plan_.splits;
    const int64_t count = std::ssize(visits_);
    for (int64_t i = count * split / plan_.splits; i < count * (split + 1) / plan_.splits; ++i) {
      tile_.first_key = visits_[i].first_key;
      tile_.keys = side_from(tile_.first_key, length);
      attend(task * plan_.rows, visits_[i].needs_mask);
    }
  }

 private:
  struct Visit {
    int64_t first_key = 0;
    bool needs_mask = false;
  };

  // Returns the sequence's length.
  int64_t start_bundle(const Bundle& bundle) {
    int64_t length = problem_.shape.keys;
    int64_t position = bundle.first_query;
    if (const auto& lengths = problem_.keys.lengths) {
      length =
          std::clamp<int64_t>(index_at(*lengths, bundle.batch * lengths->strides[0]), 0, length);
      position += length - problem_.shape.queries;
    }
    bundle_ = bundle;
    padding_ = std::clamp<int64_t>(-position, 0, bundle.queries);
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
    return length;
  }

  void list_visits(int64_t length) {
    const bool per_head =
        (program_.graph.dependence[program_.keep] & (kOnHead | kOnBlockState)) != 0;
    const int64_t first_row = tile_.first_query / kTile;
    const int64_t last_row = (tile_.first_query + tile_.queries - 1) / kTile;
    verdicts_.clear();
    for (int64_t head = 0; head < (per_head ? problem_.shape.group() : 1); ++head) {
      for (int64_t row = first_row; row <= last_row; ++row) {
        const auto states = classifier_.classify_row(tile_.batch, tile_.head + head, row)
                                .first(ceil_div(length, kTile));
        if (verdicts_.empty()) verdicts_.assign(states.begin(), states.end());
        std::ranges::transform(states, verdicts_, verdicts_.begin(),
                               [](auto a, auto b) { return a == b ? a : BlockState::kPartial; });
      }
    }
    visits_.clear();
    for (int64_t column = 0; column < std::ssize(verdicts_); ++column) {
      if (verdicts_[column] == BlockState::kEmpty) continue;
      visits_.push_back({column * kTile, verdicts_[column] == BlockState::kPartial});
    }
  }

  void attend(int64_t first_result, bool needs_mask) {
    const int64_t rows = problem_.shape.group() * bundle_.queries;
    cache_.move_to(tile_);
    kernels_.score(queries_.matrix(), rows, cache_.keys(), scores_.matrix());
    for (int64_t head = 0; head < problem_.shape.group(); ++head) {
      Tile tile = tile_;
      tile.head += head;
      const Matrix scores = scores_.at(head * bundle_.queries + padding_);
      if (program_.graph[program_.score].op != Op::kScore) modify(tile, scores);
      if (needs_mask) mask(tile, scores);
    }
    const FlushDenormals flush;
    for (int64_t row = 0; row < rows; ++row) {
      float* scores = scores_.matrix().row(row);
      const bool is_padding = row % bundle_.queries < padding_;
      if (is_padding || cache_.missing().any()) {
        for (int key = 0; key < kTile; ++key) {
          if (is_padding || cache_.missing()[key]) scores[key] = kMinusInfinity;
        }
      }
      rescale_[row] = kernels_.weigh(scores, plan_.softmaxes[first_result + row]);
    }
    kernels_.accumulate(scores_.matrix(), rescale_.data(), rows, cache_.values(),
                        plan_.sums.at(first_result));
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
  CacheReader cache_;
  BlockClassifier classifier_;
  Interpreter keep_;
  Interpreter modification_;
  Panel queries_;
  Panel scores_;
  std::vector<float> rescale_;
  std::vector<BlockState> verdicts_;
  std::vector<Visit> visits_;

  Bundle bundle_;
  int64_t padding_ = 0;  // The bundle's queries that come before position zero.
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
    plan.tiles.kernels.write_rows(merged, 1, query_rows(outputs.output, query));

    const Lse lse = lse_of(max, sum);
    *query_entries(outputs.lse, query) = lse.rounded;
    if (outputs.lse_residual.data == nullptr) continue;
    *query_entries(outputs.lse_residual, query) = lse.residual;
  }
}

}  // namespace

void decode(const DecodeProblem& problem, const Outputs& outputs, const Context& context) {
  DecodePlan plan(problem);
  PerWorker<DecodeWorker> workers(context);
  parallel_for(context, plan.bundles * plan.splits,
               [&](int64_t task, int worker) { workers.get(worker, &plan).run(task); });
  parallel_for(context, plan.bundles,
               [&](int64_t bundle, int /*worker*/) { write_bundle(plan, bundle, outputs); });
}

}  // namespace keel::attention::cpu
