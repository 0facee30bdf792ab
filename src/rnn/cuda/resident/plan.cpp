#include "rnn/cuda/resident/plan.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace keel::rnn::cuda::resident {
namespace {

constexpr int kMostWeightRegisters = 128;  // Half of a thread's. The cell needs the others.
constexpr int kMostWidth = 4;
constexpr int kMostRows = 64;

double cycles_per_turn(const Tiling& tiling) {
  constexpr double kPerInstruction = 1.6;
  constexpr double kInstructionLatency = 17;  // With two chains of them.
  constexpr double kSharedBytesPerCycle = 128;
  constexpr double kCell = 850;  // With the two barriers.
  constexpr double kCellPerWidth = 250;
  constexpr double kExchange = 600;  // A store to L2, and about one and a half loads.
  constexpr double kMailBytesPerCycle = 32;

  const int instructions = 2 * tiling.warp_chunks();
  const double multiplying =
      std::max(kPerInstruction * kWarps * tiling.warp_tiles() * tiling.rows / kTileRows,
               kInstructionLatency) *
      instructions;
  const int shared_words = tiling.rows * (kWarps * tiling.warp_chunks() * kChunkWords +
                                          2 * tiling.splits * tiling.lines());
  const int mail_words = tiling.received_words() * (tiling.is_forward ? 1 : 2);
  return multiplying + 4 * shared_words / kSharedBytesPerCycle + kCell +
         kCellPerWidth * tiling.width() +
         (tiling.slices() == 1 ? 0 : kExchange + 4 * mail_words / kMailBytesPerCycle);
}

Plan plan_with(const Tiling& tiling, const Problem& problem, const runtime::DeviceInfo& device) {
  constexpr double kLoadingPerRegister = 0.06;
  const int64_t tiles = ceil_div(problem.batch, tiling.rows);
  const int64_t groups = std::min<int64_t>(tiles, device.multiprocessors / tiling.slices());
  const double turns = turns_in(ceil_div(tiles, groups), problem);
  const double moving =
      moving_time(problem, tiling.is_forward ? Pass::kForward : Pass::kBackward, device);
  const double computing = turns * cycles_per_turn(tiling) / kCyclesPerMicrosecond;
  return {tiling, static_cast<int>(groups),
          kLaunch + kLoadingPerRegister * tiling.weight_registers() + computing + moving / 8};
}

}  // namespace

std::optional<Plan> plan_loop(const Problem& problem, Pass pass,
                              const runtime::DeviceInfo& device) {
  if (is_exact(problem) || problem.projects || problem.steps == 0) return std::nullopt;
  std::optional<Plan> best;
  for (int units = 8; units * kTileRows <= kMostWidth * kThreads; units *= 2) {
    const int64_t slices = ceil_div(problem.hidden, units);
    if (slices > device.multiprocessors) continue;
    for (int rows = kTileRows; rows * units <= kMostWidth * kThreads && rows <= kMostRows;
         rows *= 2) {
      for (int splits = 1; splits <= kWarps; splits *= 2) {
        const Tiling tiling{pass == Pass::kForward,
                            size_of(problem.dtype),
                            problem.gates(),
                            static_cast<int>(problem.hidden),
                            units,
                            rows,
                            splits};
        if (tiling.weight_registers() > kMostWeightRegisters ||
            tiling.shared_bytes() > device.shared_bytes_per_block) {
          continue;
        }
        const Plan plan = plan_with(tiling, problem, device);
        if (!best || plan.microseconds < best->microseconds) best = plan;
      }
    }
  }
  return best;
}

}  // namespace keel::rnn::cuda::resident
