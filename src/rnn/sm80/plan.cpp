#include "rnn/sm80/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "runtime/blas.h"

namespace keel::rnn::sm80 {
namespace {

int tiles_of(int64_t count) { return static_cast<int>(ceil_div(count, kPatchSide)); }

PackingJob matrix(int64_t units, int64_t unit_stride, int64_t terms, int64_t term_stride,
                  int gates = 1, int64_t gate_stride = 0) {
  return {.source = nullptr,
          .blocks = nullptr,
          .unit_stride = unit_stride,
          .term_stride = term_stride,
          .gate_stride = gate_stride,
          .units = static_cast<int>(units),
          .terms = static_cast<int>(terms),
          .gates = gates,
          .block_count = 0};
}

// The backward pass multiplies by the transposes, and sums over the gates.
std::array<PackingJob, 2> matrices_of(const Problem& problem, Pass pass) {
  const int64_t hidden = problem.hidden;
  const int64_t outputs = problem.outputs;
  if (pass == Pass::kForward) {
    return {matrix(hidden, outputs, outputs, 1, problem.gates(), hidden * outputs),
            matrix(outputs, hidden, hidden, 1)};
  }
  return {matrix(outputs, 1, hidden, outputs, problem.gates(), hidden * outputs),
          matrix(hidden, 1, outputs, hidden)};
}

// One patch to a warp makes a step short. Once there are several for every warp, sharing operands
// among patches matters more, as far as there are registers for their sums.
Tiling tiling_of(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  const int64_t patches = int64_t{tiles_of(problem.batch)} * tiles_of(problem.hidden);
  const int64_t warps = int64_t{kWarps} * device.multiprocessors;
  if (pass == Pass::kBackward) {
    return problem.steps > 1 && patches >= 3 * warps ? Tiling{2, 2} : Tiling{1, 1};
  }
  const bool is_ieee = problem.dtype == DType::kFloat32 && problem.precision == Precision::kIeee;
  return !is_ieee && 2 * patches >= 3 * warps ? Tiling{2, 1} : Tiling{1, 1};
}

// Cuts the units into `slices` and gives the rest of the device to the rows. Returns the time that
// a step should take, in products of one block of weights.
int64_t divide(Plan& plan, int slices, const runtime::DeviceInfo& device) {
  Schedule& schedule = plan.schedule;
  const Variant& variant = plan.variant;
  schedule.slices = slices;
  schedule.row_items_per_block =
      static_cast<int>(ceil_div(schedule.row_items, device.multiprocessors / slices));
  plan.blocks = slices * ceil_div(schedule.row_items, schedule.row_items_per_block);

  const bool can_split = Tiling{variant.tile_rows, variant.tile_units}.is_single();
  int64_t most_items = 1;
  int64_t weight_blocks = 0;
  for (int i = 0; i < plan.phases; ++i) {
    Phase& phase = schedule.phases[i];
    phase.unit_items_per_block = static_cast<int>(ceil_div(phase.unit_items, slices));
    most_items =
        std::max(most_items, int64_t{phase.unit_items_per_block} * schedule.row_items_per_block);
    weight_blocks += plan.packing.at(i).block_count / phase.unit_items * phase.unit_items_per_block;
  }
  const auto idle_share = static_cast<unsigned>(std::max<int64_t>(kWarps / most_items, 1));
  schedule.splits = can_split ? static_cast<int>(std::bit_floor(idle_share)) : 1;

  const int64_t fixed_bytes = partial_sum_bytes(schedule.splits);
  const int64_t weight_bytes = weight_blocks * kPatchElements * size_of(variant.dtype);
  schedule.weights_are_resident = fixed_bytes + weight_bytes <= device.shared_bytes_per_block;
  plan.shared_bytes = fixed_bytes + (schedule.weights_are_resident ? weight_bytes : 0);

  constexpr int kCostFromL2 = 3;
  return weight_blocks * schedule.row_items_per_block *
         (schedule.weights_are_resident ? 1 : kCostFromL2);
}

}  // namespace

std::optional<std::string> why_not(const Problem& problem) {
  if (problem.gates() == 1) return "it has no plain cell";
  if (problem.dtype == DType::kFloat64) return "it has no float64";
  if (problem.padding > 0) return "it takes no packed sequences";
  return std::nullopt;
}

double estimate(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  constexpr double kExchange = 3.5;  // A fence, a counter and a trip to L2, for each product.
  constexpr double kShareOfPeak = 0.2;
  const cuda::Rates rates(problem, device);
  const double weights = cuda::recurrent_weights(problem);
  const double bytes = weights * size_of(problem.dtype);
  const bool streams = bytes > 1.0 * device.shared_bytes_per_block * device.multiprocessors;
  const double share = cuda::is_exact(problem) ? 3 * kShareOfPeak : kShareOfPeak;
  const double step = kExchange * (problem.projects ? 2 : 1) +
                      weights * round_up(problem.batch, kPatchSide) / (share * rates.products) +
                      (streams ? 2 * rates.reading(bytes) : 0);
  const double slowdown = pass == Pass::kForward ? 1 : 1.3;  // Every block reads all the gates.
  return 2 * cuda::kLaunch + slowdown * step * problem.steps +
         cuda::moving_time(problem, pass, device) / 2;
}

Variant variant_of(const Problem& problem, Pass pass) {
  return {.pass = pass,
          .cell = problem.cell,
          .dtype = problem.dtype,
          .precision = problem.dtype == DType::kFloat32 ? problem.precision : Precision::kIeee,
          .projects = problem.projects};
}

Plan plan_loop(const Problem& problem, Pass pass, bool aligned, const runtime::DeviceInfo& device) {
  const Tiling tiling = tiling_of(problem, pass, device);
  Plan plan;
  plan.variant = variant_of(problem, pass);
  plan.variant.tile_rows = tiling.rows;
  plan.variant.tile_units = tiling.units;
  plan.variant.aligned = aligned && problem.hidden % 4 == 0 && problem.outputs % 4 == 0;
  plan.phases = problem.projects ? 2 : 1;
  plan.schedule.row_items = static_cast<int>(ceil_div(tiles_of(problem.batch), tiling.rows));
  plan.row_tiles = plan.schedule.row_items * tiling.rows;

  const std::array matrices = matrices_of(problem, pass);
  int most_slices = 1;
  for (int i = 0; i < plan.phases; ++i) {
    PackingJob& job = plan.packing.at(i) = matrices.at(i);
    Phase& phase = plan.schedule.phases[i];
    phase.units = job.units;
    phase.depth = tiles_of(job.terms) * (pass == Pass::kForward ? 1 : job.gates);
    phase.unit_items = static_cast<int>(ceil_div(tiles_of(job.units), tiling.units));
    job.block_count = int64_t{phase.unit_items} * tiling.units * tiles_of(job.terms) * job.gates;
    most_slices = std::max(most_slices, std::min(phase.unit_items, device.multiprocessors));
  }

  // Of equals, the one with the most slices has the least to load before it starts.
  int best = 1;
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (int slices = most_slices; slices >= 1; --slices) {
    const int64_t time = divide(plan, slices, device);
    if (time < least_time) std::tie(best, least_time) = std::pair(slices, time);
  }
  divide(plan, best, device);
  return plan;
}

bool takes_single_step(const Problem& problem, bool aligned, const runtime::DeviceInfo& device) {
  const int chunk = 16 / size_of(problem.dtype);
  if (problem.steps != 1 || problem.projects || !aligned || why_not(problem)) return false;
  if (problem.inputs % chunk != 0 || problem.hidden % chunk != 0) return false;
  // A few thread blocks would take longer over long sums than the launches that they save.
  constexpr int kLongSum = 1024;
  return problem.inputs + problem.hidden <= kLongSum ||
         2 * single_step_blocks(problem) >= static_cast<unsigned>(device.multiprocessors);
}

unsigned single_step_blocks(const Problem& problem) {
  return ceil_div(problem.batch, kPanelLines) * ceil_div(problem.hidden, kStepUnits);
}

// On all but the A100, H100, B200 and their kin, float64 has a 64th of float32's speed.
bool has_fast_float64(const runtime::DeviceInfo& device) {
  return device.level() == 80 || device.level() == 90 || device.level() == 100;
}

// cuBLASLt has no tf32x3. And in a modest single step, its calls take longer than its kernels.
bool multiplies_itself(const Problem& problem, const runtime::DeviceInfo& device) {
  if (problem.dtype != DType::kFloat32) return false;
  if (problem.precision == Precision::kIeee && !has_fast_float64(device)) return false;
  constexpr double kModest = 1LL << 32;  // Multiply-adds, for the input and the state together.
  const double work = static_cast<double>(problem.batch) * problem.gates() * problem.hidden *
                      (problem.inputs + problem.outputs);
  return problem.precision == Precision::kTf32x3 ||
         (problem.steps == 1 && problem.batch >= kPanelLines && work <= kModest);
}

int product_splits(int64_t tiles, int64_t terms, const runtime::DeviceInfo& device) {
  constexpr int kFewestTerms = 256;
  constexpr int kFittingTiles =
      runtime::kProductWorkspaceBytes / (sizeof(float) * kPanelLines * kPanelLines);
  const int blocks = std::min(device.multiprocessors, kFittingTiles);
  return static_cast<int>(std::max<int64_t>(std::min(blocks / tiles, terms / kFewestTerms), 1));
}

}  // namespace keel::rnn::sm80
