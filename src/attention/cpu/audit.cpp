#include "attention/cpu/audit.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "attention/cpu/scorer.h"
#include "base/cpu/per_worker.h"
#include "base/fault.h"
#include "base/parallel.h"

namespace keel::attention::cpu {
namespace {

class Auditor {
 public:
  explicit Auditor(const Plan& plan)
      : plan_(plan),
        classifier_(plan.mask),
        faults_(plan.mask.keep),
        culprit_(plan.modification),
        reader_(plan.problem) {}

  // A row of tiles, as in the forward pass.
  std::optional<device::Fault> search(Tile tile) {
    const Sequence& sequence = plan_.sequences[tile.batch];
    const Band band = plan_.band_of(sequence);
    const IntRange columns = band.columns(tile, sequence.keys);
    const int64_t first_query = tile.first_query;
    // A program that reads positions never meets a negative one.
    const int64_t first_position = sequence.first_position(plan_.problem);
    tile.first_query = std::max<int64_t>(first_position + first_query, 0);
    const int64_t hidden = tile.first_query - (first_position + first_query);
    const Grid grid{std::max<int64_t>(first_position, 0) + sequence.queries, sequence.keys};

    for (int64_t row = tile.first_query / kTile;
         row * kTile < std::min(tile.first_query + tile.queries, grid.queries); ++row) {
      for (const auto block :
           classifier_.kept_blocks({grid, tile.batch, tile.head, row}, columns)) {
        tile.first_key = block.column * kTile;
        tile.keys = side_from(tile.first_key, sequence.keys);
        faults_.move_to(tile);
        if (plan_.kernels.count_true(tile, faults_.result(0)) == 0) continue;
        reader_.move_to(sequence, tile);
        if (auto fault = first_in(tile, band, first_query, hidden)) return fault;
      }
    }
    return std::nullopt;
  }

 private:
  // The first `hidden` queries from `first_query` on all stand at the tile's first position.
  std::optional<device::Fault> first_in(const Tile& tile, const Band& band, int64_t first_query,
                                        int64_t hidden) {
    for (int query = 0; query < tile.queries; ++query) {
      const int column = static_cast<int>(std::max<int64_t>(query - hidden, 0));
      for (int key = 0; key < tile.keys; ++key) {
        const bool is_valid =
            band.keeps(first_query + query - (tile.first_key + key)) && !reader_.evicted()[key];
        if (!is_valid || faults_.result_at(0, key, column).integer == 0) continue;
        culprit_.move_to(tile);
        return device::fault_of_program(plan_.problem.op,
                                        culprit_.result_at(0, key, column).integer,
                                        culprit_.result_at(1, key, column).integer);
      }
    }
    return std::nullopt;
  }

  const Plan& plan_;
  BlockClassifier classifier_;
  Interpreter faults_;
  Interpreter culprit_;
  KeyReader reader_;
};

}  // namespace

void audit(const Problem& problem, const Context& context) {
  const auto [index, size] = problem.program->culprit;
  const Plan plan(problem, std::array{index, size});
  std::vector<Tile> rows;
  for (int64_t sequence = 0; sequence < problem.audited_sequences(); ++sequence) {
    for (int64_t head = 0; head < problem.audited_heads(); ++head) {
      for (int64_t row = 0; row < plan.rows(sequence); ++row) {
        rows.push_back(plan.row_tile(sequence, head, row));
      }
    }
  }

  // The error does not depend on which thread is first.
  std::vector<std::optional<device::Fault>> faults(rows.size());
  PerWorker<Auditor> auditors(context);
  parallel_for(context, std::ssize(rows), [&](int64_t task, int worker) {
    faults[task] = auditors.get(worker, plan).search(rows[task]);
  });
  for (const auto& fault : faults) {
    if (fault) throw_fault(*fault);
  }
}

}  // namespace keel::attention::cpu
