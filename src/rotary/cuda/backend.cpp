#include "rotary/cuda/backend.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/arithmetic.h"
#include "base/error.h"
#include "jit/modules.h"
#include "jit/spelling.h"
#include "runtime/fault_log.h"

namespace keel::rotary::cuda {
namespace {

// Two rounds of a block's threads: enough to outweigh finding the tokens' positions.
constexpr int64_t kTileRuns = 2 * int64_t{kBlockThreads};
constexpr size_t kRunAlignment = 16;

bool has_wide_runs(const Features& x) {
  return x.feature_stride == 1 && is_aligned_to(kRunAlignment, x.data) &&
         (x.batch_stride | x.token_stride | x.head_stride) % kWidestRun == 0;
}

bool has_wide_runs(const Table& table) {
  return table.pair_stride == 1 && is_aligned_to(kRunAlignment, table.data) &&
         table.position_stride % kWidestRun == 0;
}

}  // namespace

Plan plan_rotation(const Problem& problem) {
  const Rotation& rotation = problem.rotation;
  const bool is_wide = (rotation.pairs | rotation.copied_features) % kWidestRun == 0 &&
                       has_wide_runs(rotation.from) && has_wide_runs(rotation.to) &&
                       has_wide_runs(rotation.cos) && has_wide_runs(rotation.sin);
  const int run = is_wide ? kWidestRun : 1;
  const int64_t row_runs =
      int64_t{rotation.heads} * (rotation.pairs + rotation.copied_features) / run;
  const int64_t tile_rows =
      std::clamp<int64_t>(kTileRuns / std::max<int64_t>(row_runs, 1), 1, kBlockThreads);
  const int64_t blocks = ceil_div(rotation.rows, tile_rows);
  require(blocks <= runtime::kMostBlocks,
          "apply_rotary: the tokens must fit in 2^31 thread blocks, got {} tokens", rotation.rows);
  return {.variant = {problem.dtype, problem.table_dtype, run, rotation.interleaved},
          .tile_rows = static_cast<int>(tile_rows),
          .blocks = static_cast<unsigned>(blocks)};
}

jit::Source source(const Variant& variant, const runtime::DeviceInfo& device) {
  const std::string function =
      fmt::format("rotate<{}, {}, {}, {}>", jit::device_type(variant.dtype),
                  jit::device_type(variant.table_dtype), variant.run, variant.interleaved);
  return jit::kernel_source("keel_rotate", "rotary/cuda", "rotate", "kBlockThreads",
                            "KernelArguments", function, device);
}

void run(const Problem& problem, const runtime::CallStream& stream) {
  const Plan plan = plan_rotation(problem);
  const KernelArguments arguments{
      .rotation = problem.rotation,
      .tile_rows = plan.tile_rows,
      .faults = runtime::fault_log(stream.device, device::Operator::kRotary)};
  jit::launch<source>(plan.variant, {plan.blocks, kBlockThreads}, stream, &arguments);
}

}  // namespace keel::rotary::cuda
