#include "rnn/sm90/plan.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace keel::rnn::sm90 {
namespace {

constexpr double kLoadedBytesPerCycle = 64;  // From L2 into one multiprocessor.

constexpr bool is_width_of_wgmma(int columns) {
  return columns <= 256 && columns % (columns <= 128 ? 16 : 32) == 0;
}

// A cluster lies within one group of up to 18 multiprocessors, and the groups differ from chip to
// chip. So the larger the clusters, the more multiprocessors are left over.
int clusters_at_once(int splits, const runtime::DeviceInfo& device) {
  const int usable = splits <= 2 ? 132 : splits <= 4 ? 120 : 112;
  return std::max(device.multiprocessors * usable / 132 / splits, 1);
}

double estimate(const Plan& plan, const Problem& problem, Pass pass,
                const runtime::DeviceInfo& device) {
  constexpr double kBetweenLaunches = 2;
  constexpr double kPerTile = 1.5;  // The ring fills, and the sums change hands.
  constexpr double kPerCluster = 0.8;
  constexpr double kPerSplit = 0.5;
  constexpr double kPerWarpgroup = 0.5;
  constexpr double kLeastPanelCycles = 280;  // Its barriers, and four instructions in a chain.
  constexpr double kPerRoundOfStrips = 0.6;  // A strip for each thread.
  const Tiling& tiling = plan.tiling;
  const cuda::Rates rates(problem, device);
  const int64_t batch = ceil_div(problem.rows(), problem.steps);
  const int64_t rows = std::min<int64_t>(tiling.rows, batch);
  const int64_t tiles = ceil_div(batch, tiling.rows) * tiling.tiles;
  const int64_t waves = ceil_div(tiles, clusters_at_once(tiling.splits, device));

  // A warpgroup's instruction takes half a cycle for each column, but reads 2 KiB in any case.
  const double multiplying =
      4.0 * tiling.rows / kGroupRows * std::max(plan.columns / 2, 16 + plan.columns / 4);
  const double loading =
      static_cast<double>(rows + plan.columns) * kLineBytes / kLoadedBytesPerCycle;
  const double product = waves * ceil_div(tiling.panels, tiling.splits) *
                         std::max({multiplying, loading, kLeastPanelCycles}) /
                         cuda::kCyclesPerMicrosecond;
  const int64_t strips = ceil_div(rows, tiling.splits) * tiling.units / kStripWidth;
  const double cells = waves * (kPerTile + kPerWarpgroup * tiling.rows / kGroupRows +
                                (tiling.splits > 1 ? kPerCluster + kPerSplit * tiling.splits : 0) +
                                kPerRoundOfStrips * ceil_div(strips, kThreads));

  const double weight_bytes = cuda::recurrent_weights(problem) * size_of(problem.dtype);
  const double step = kBetweenLaunches + std::max(product, rates.reading(weight_bytes)) + cells;
  return 3 * cuda::kLaunch + 3 * weight_bytes / rates.memory_bytes + step * problem.steps +
         (pass == Pass::kForward ? 0.5 : 0.9) * cuda::moving_time(problem, pass, device);
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem, const runtime::DeviceInfo& device) {
  if (!device.is_hopper()) return "it needs a Hopper GPU";
  if (cuda::is_exact(problem)) return "it multiplies only in TF32 and in 16 bits";
  if (problem.projects) return "it has no projection";
  if (problem.steps == 0) return "there are no steps";
  return std::nullopt;
}

Plan plan_steps(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  const bool is_forward = pass == Pass::kForward;
  const int gate_stride = static_cast<int>(round_up(problem.hidden, kStripWidth));
  const int64_t terms = is_forward ? problem.hidden : problem.gates() * int64_t{gate_stride};
  const int panels = static_cast<int>(ceil_div(terms * size_of(problem.dtype), kLineBytes));

  Plan best{{}, 0, std::numeric_limits<double>::infinity()};
  for (const int units : {16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256}) {
    const int columns = units * (is_forward ? problem.gates() : 1);
    if (!is_width_of_wgmma(columns)) continue;
    const int tiles = static_cast<int>(ceil_div(problem.hidden, units));
    for (const int rows : {kGroupRows, kMostRows}) {
      for (const int splits : {1, 2, 4, 8}) {
        if (splits > std::min(panels, device.multiprocessors)) continue;
        Plan plan{{{tiles, units, panels, gate_stride}, rows, splits}, columns, 0};
        plan.microseconds = estimate(plan, problem, pass, device);
        if (plan.microseconds < best.microseconds) best = plan;
      }
    }
  }
  return best;
}

RowsTiling rows_tiling(const Problem& problem, Pass pass) {
  return {pass == Pass::kForward, size_of(problem.dtype), problem.gates(),
          static_cast<int>(problem.hidden)};
}

std::optional<double> estimate_rows(const Problem& problem, Pass pass,
                                    const runtime::DeviceInfo& device) {
  constexpr int kFewestStages = 3;
  constexpr int kMostUnits =
      384;  // Going backward, all their sums are in one warpgroup's registers.
  constexpr double kPerPiece = 1.5;
  const RowsTiling tiling = rows_tiling(problem, pass);
  if (problem.hidden > kMostUnits || tiling.stages() < kFewestStages) return std::nullopt;

  const double loading = 1.0 * tiling.tiles() * tiling.panels() * tiling.tile_lines() * kLineBytes /
                         kLoadedBytesPerCycle / cuda::kCyclesPerMicrosecond;
  const double turn = kPerPiece * tiling.pieces() + loading / 3;  // They mostly overlap.
  const double waves = ceil_div(ceil_div(problem.batch, kPieceSide), device.multiprocessors);
  const double turns = cuda::turns_in(waves, problem);
  return 2 * cuda::kLaunch + std::max(turns * turn, cuda::moving_time(problem, pass, device));
}

}  // namespace keel::rnn::sm90
