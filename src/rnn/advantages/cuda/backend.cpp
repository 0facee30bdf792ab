#include "rnn/advantages/cuda/backend.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "rnn/advantages/layout.h"

namespace keel::rnn::advantages::cuda {
namespace {

// Two sectors of floats. Wider tiles would leave fewer blocks, each with more tiles to wait for.
constexpr int kCoalescedLanes = 16;

int power_of_two_for(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(count, most))));
}

}  // namespace

Plan plan_scan(const Scan& scan) {
  const bool reads_along_time = runs_along_time(scan, kValue);
  const bool writes_along_time = runs_along_time(scan, kAdvantage);
  const int fewest_lanes =
      reads_along_time && writes_along_time ? 1 : power_of_two_for(scan.lanes, kCoalescedLanes);
  const int steps =
      std::max(power_of_two_for(scan.steps, kTileArea / fewest_lanes), kTileArea / kMostTileLanes);
  const int lanes = kTileArea / steps;
  const int64_t blocks = ceil_div(scan.lanes, lanes) * scan.outer_count;
  require(blocks <= runtime::kMostBlocks,
          "{}: the sequences must fit in 2^31 thread blocks, got {} sequences",
          scan.is_vtrace ? "vtrace" : "gae", scan.lanes * scan.outer_count);
  return {{scan, steps, lanes, reads_along_time, writes_along_time}, static_cast<unsigned>(blocks)};
}

jit::Source scan_source(const Variant& variant, const runtime::DeviceInfo& device) {
  const auto [dtype, is_vtrace] = variant;
  return jit::kernel_source(is_vtrace ? "keel_vtrace" : "keel_gae", "rnn/advantages/cuda", "halves",
                            "kBlockThreads", "BlockArguments",
                            fmt::format("Scanner<{}, {}, {}>::run", jit::device_type(dtype),
                                        dtype == DType::kFloat64 ? "double" : "float", is_vtrace),
                            device);
}

void run(const Scan& scan, DType dtype, const runtime::Stream& stream) {
  const Plan plan = plan_scan(scan);
  jit::launch<scan_source>(Variant{dtype, scan.is_vtrace}, {plan.blocks, kBlockThreads}, stream,
                           &plan.arguments);
}

}  // namespace keel::rnn::advantages::cuda
