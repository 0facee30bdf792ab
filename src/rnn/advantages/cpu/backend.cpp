// Compiles the scan for each instruction set, and picks one set at run time.
#include "rnn/advantages/cpu/backend.h"

#include "base/arithmetic.h"
#include "base/cpu/denormals.h"
#include "base/cpu/per_worker.h"
#include "base/cpu/targets.h"
#include "base/cpu/work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rnn/advantages/cpu/backend.cpp"
#include <hwy/foreach_target.h>  // Before any other header that is compiled for each target.

#include "rnn/advantages/cpu/scanner-inl.h"

namespace keel::rnn::advantages::cpu::HWY_NAMESPACE {

// About 50 microseconds of work, which repays waking a thread.
constexpr int64_t kElementsPerTask = 16384;

// Tiles are long in the direction that memory runs, as far as that leaves work for every thread.
int64_t tile_lanes_for(const Scan& scan, int threads) {
  if (runs_along_time(scan, kValue)) return kMaxLanes;
  return std::min(round_up(ceil_div(scan.lanes, threads), kMaxLanes), kMostLanes);
}

template <typename Real>
void run_in(const Scan& scan, DType dtype, const Context& context) {
  const int64_t tile_lanes = tile_lanes_for(scan, thread_count(context));
  const int64_t groups = ceil_div(scan.lanes, tile_lanes) * scan.outer_count;
  const int64_t groups_per_task =
      ceil_div(kElementsPerTask, scan.steps * std::min<int64_t>(scan.lanes, tile_lanes));
  PerWorker<Scanner<Real>> scanners(context);
  parallel_for_parts(context, groups, groups_per_task, [&](Range part, int worker) {
    const FlushDenormals flush;
    Scanner<Real>& scanner = scanners.get(worker, scan, dtype, tile_lanes);
    for (int64_t group = part.first; group < part.end(); ++group) {
      scanner.run(group % scan.outer_count, group / scan.outer_count * tile_lanes);
    }
  });
}

void run_vectorised(const Scan& scan, DType dtype, const Context& context) {
  (dtype == DType::kFloat64 ? run_in<double> : run_in<float>)(scan, dtype, context);
}

}  // namespace keel::rnn::advantages::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace keel::rnn::advantages::cpu {

HWY_EXPORT(run_vectorised);

void run(const Scan& scan, DType dtype, const Context& context) {
  HWY_DYNAMIC_DISPATCH(run_vectorised)(scan, dtype, context);
}

}  // namespace keel::rnn::advantages::cpu
#endif
