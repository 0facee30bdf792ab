#include "rnn/cuda/plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"
#include "rnn/cuda/narrow/loop.h"
#include "rnn/sm80/plan.h"

namespace keel::rnn::cuda {
namespace {

// Each product is a launch of cuBLASLt and one of ours, and the host may be the slower side.
double estimate_stepwise(const Problem& problem, Pass pass, const runtime::DeviceInfo& device) {
  constexpr double kHostTime = 11;
  // Two kernels start and drain. Going backward, a third adds up a long sum's parts.
  const double gaps = pass == Pass::kForward ? 7 : 11;
  constexpr int64_t kLeastRows = 64;
  const Rates rates(problem, device);
  const int products = problem.projects ? 2 : 1;
  const int64_t batch = ceil_div(problem.rows(), std::max<int64_t>(problem.steps, 1));
  const double weights = recurrent_weights(problem);
  const double multiplying = std::max(weights * round_up(batch, kLeastRows) / rates.products,
                                      rates.reading(weights * size_of(problem.dtype)));
  const double step = std::max(products * gaps + multiplying, products * kHostTime);
  const double slowdown = is_exact(problem) ? 1.6 : 1;  // Fitted to large batches on an H200.
  return 2 * kLaunch + slowdown * (step * problem.steps + 1.2 * moving_time(problem, pass, device));
}

}  // namespace

std::optional<Loop> loop_named(std::string_view name) {
  if (name.empty()) return std::nullopt;
  constexpr std::array<std::string_view, 6> kNames{"narrow",     "resident", "sm90-rows",
                                                   "sm90-steps", "sm80",     "stepwise"};
  const auto* found = std::ranges::find(kNames, name);
  require(found != kNames.end(), "torchkeel: TORCHKEEL_RNN_LOOP must be one of {}, got '{}'",
          fmt::join(kNames, ", "), name);
  return static_cast<Loop>(found - kNames.begin());
}

Plan plan_pass(const Problem& problem, Pass pass, const runtime::DeviceInfo& device,
               std::optional<Loop> preferred) {
  Plan best{Loop::kStepwise, estimate_stepwise(problem, pass, device)};
  const auto consider = [&](Loop loop, double microseconds) {
    if (loop == preferred || (best.loop != preferred && microseconds < best.microseconds)) {
      best.loop = loop;
      best.microseconds = microseconds;
    }
  };
  if (!sm80::why_not(problem)) consider(Loop::kSm80, sm80::estimate(problem, pass, device));
  if (const auto time = narrow::estimate(problem, pass, device)) consider(Loop::kNarrow, *time);
  if (const auto plan = resident::plan_loop(problem, pass, device)) {
    best.resident = *plan;
    consider(Loop::kResident, plan->microseconds);
  }
  if (sm90::why_not(problem, device)) return best;
  if (const auto time = sm90::estimate_rows(problem, pass, device))
    consider(Loop::kSm90Rows, *time);
  // A launch for each step cannot beat that, and a small layer would notice the search for a
  // tiling.
  if (!preferred && best.microseconds < kLaunch * (problem.steps + 3)) return best;
  best.steps = sm90::plan_steps(problem, pass, device);
  consider(Loop::kSm90Steps, best.steps.microseconds);
  return best;
}

}  // namespace keel::rnn::cuda
