// The GPU's scan with no GPU: its plans, its compilation, and its results when the host runs it.
#include <array>
#include <cmath>

#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "rnn/advantages/cuda/backend.h"
#include "rnn/advantages/example.h"
// These two go last, and in this order.
#include "device/host_cuda.h"
#include "rnn/advantages/cuda/kernels/scan.cuh"

namespace keel::rnn::advantages::cuda {
namespace {

TEST(AdvantageKernel, MatchesALoopInEveryLayout) {
  check_every_geometry<float>([](const Scan& scan) {
    const Plan plan = plan_scan(scan);
    host_cuda::launch(plan.blocks, kBlockThreads, [&] {
      (scan.is_vtrace ? Scanner<float, float, true>::run
                      : Scanner<float, float, false>::run)(plan.arguments);
    });
  });
}

TEST(AdvantageKernel, ThreadsFollowEachTensorsInnermostDimension) {
  const Plan batch_major = plan_scan(Example<float>({{64, 128, 1}, {2, 1, 0}}, false).scan);
  EXPECT_TRUE(batch_major.arguments.reads_along_time && batch_major.arguments.writes_along_time);
  EXPECT_EQ(batch_major.arguments.tile_steps, 128);

  const Plan transposed = plan_scan(Example<float>({{64, 128, 1}, {2, 0, 1}}, false).scan);
  EXPECT_TRUE(!transposed.arguments.reads_along_time && transposed.arguments.writes_along_time);

  const Plan time_major = plan_scan(Example<float>({{1, 128, 64}, {2, 1, 0}}, false).scan);
  EXPECT_FALSE(time_major.arguments.reads_along_time || time_major.arguments.writes_along_time);
  EXPECT_EQ(time_major.arguments.tile_lanes, 16);
}

TEST(AdvantageKernel, CompilesForOldAndNewGpus) {
  jit::expect_no_spills(scan_source({DType::kFloat32, false}, cards::kH100));
  jit::expect_no_spills(scan_source({DType::kBFloat16, true}, cards::kT4));
  const std::array<Variant, 4> variants{{{DType::kFloat32, true},
                                         {DType::kFloat64, true},
                                         {DType::kBFloat16, false},
                                         {DType::kFloat16, false}}};
  jit::spread_over_cards(variants, [](const Variant& variant, const runtime::DeviceInfo& card) {
    jit::expect_compiles(scan_source(variant, card));
  });
}

}  // namespace
}  // namespace keel::rnn::advantages::cuda
