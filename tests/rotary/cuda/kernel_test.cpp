// The GPU's rotation with no GPU: its plans, its compilation, and its results when the host runs
// it. They are compared with the CPU's, which the Python tests compare with complex products.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/calls.h"
#include "base/fault.h"
#include "base/host_tensor.h"
#include "jit/no_spills.h"
#include "jit/sampling.h"
#include "rotary/cuda/backend.h"
// It goes after the host's headers, and before the kernel's.
#include "device/host_cuda.h"
// The kernel.
#include "rotary/cuda/kernels/tile.cuh"

namespace keel::rotary::cuda {
namespace {

template <int kTheRun, bool kIsInterleaved>
struct HostFormat {
  using Element = float;
  using Angle = float;
  static constexpr int kRun = kTheRun;
  static constexpr bool kInterleaved = kIsInterleaved;

  static float round(float value) { return value; }
};

HostTensor random_floats(const std::vector<int64_t>& sizes, bool scattered = false) {
  HostTensor tensor(DType::kFloat32, sizes, scattered);
  std::mt19937 random(sizes.back());
  tensor.randomise(random);
  return tensor;
}

// Returns the message of the first fault.
std::string run_kernel(const Inputs& inputs, const TensorView& output) {
  const Problem problem = validate(inputs, output);
  const Plan plan = plan_rotation(problem);
  const KernelArguments arguments{problem.rotation, plan.tile_rows, {}};
  std::optional<Fault> first;
  const auto report = [&](const Fault& fault) { first = first.value_or(fault); };
  host_cuda::launch(plan.blocks, kBlockThreads, [&] {
    const bool is_wide = plan.variant.run == kWidestRun;
    if (plan.variant.interleaved) {
      is_wide ? rotate_tile<HostFormat<kWidestRun, true>>(arguments, report)
              : rotate_tile<HostFormat<1, true>>(arguments, report);
    } else {
      is_wide ? rotate_tile<HostFormat<kWidestRun, false>>(arguments, report)
              : rotate_tile<HostFormat<1, false>>(arguments, report);
    }
  });
  return first ? describe(*first) : "no error";
}

TEST(RotaryKernel, GivesTheCpusResults) {
  const HostTensor offsets = HostTensor::of<long long>(DType::kInt64, {9, 0, 2});
  const HostTensor cu_seq = HostTensor::of<int>(DType::kInt32, {0, 5, 5, 40});
  for (int choice = 0; choice < 32; ++choice) {
    SCOPED_TRACE(choice);
    const auto has = [&](int bit) { return (choice >> bit & 1) != 0; };
    const bool is_packed = has(0);
    const bool is_scattered = has(1);
    const auto sizes =
        is_packed ? std::vector<int64_t>{45, 5, 48} : std::vector<int64_t>{3, 15, 5, 48};
    const HostTensor x = random_floats(sizes, is_scattered);
    const HostTensor cos = random_floats({40, 16});
    const HostTensor sin = random_floats({40, 16}, is_scattered);
    const Inputs inputs{.x = x.view(),
                        .cos = cos.view(),
                        .sin = sin.view(),
                        .offset = 1,
                        .offsets = offsets.view(),
                        .cu_seq = is_packed ? std::optional(cu_seq.view()) : std::nullopt,
                        .turned_heads = 4,
                        .interleaved = has(2),
                        .conjugate = has(3),
                        .advances = choice % 3 != 0};
    const HostTensor wanted(DType::kFloat32, sizes);
    const HostTensor output = has(4) ? x : HostTensor(DType::kFloat32, sizes);
    rotate(inputs, wanted.view(), {});
    EXPECT_EQ(plan_rotation(validate(inputs, output.view())).variant.run,
              is_scattered ? 1 : kWidestRun);
    EXPECT_EQ(run_kernel(inputs, output.view()), "no error");
    EXPECT_THAT(output.values(), testing::Pointwise(testing::DoubleNear(1e-5), wanted.values()));
  }
}

TEST(RotaryKernel, WrongPositionsAndBoundariesAreFaults) {
  const HostTensor x = random_floats({4, 1, 2});
  const HostTensor table = random_floats({3, 1});
  const HostTensor output(DType::kFloat32, {4, 1, 2});
  const auto fault_with = [&](const std::vector<int>& boundaries) {
    const HostTensor cu_seq = HostTensor::of(DType::kInt32, boundaries);
    const Inputs inputs{
        .x = x.view(), .cos = table.view(), .sin = table.view(), .cu_seq = cu_seq.view()};
    const std::string on_cpu = error_of([&] { rotate(inputs, output.view(), {}); });
    EXPECT_EQ(run_kernel(inputs, output.view()), on_cpu);
    return on_cpu;
  };
  EXPECT_THAT(fault_with({0, 3, 2}), testing::HasSubstr("never decrease"));
  EXPECT_THAT(fault_with({0, 2, 5}), testing::HasSubstr("got 5"));
  EXPECT_THAT(fault_with({0, 4}), testing::HasSubstr("the 3 rows of cos and sin, got 3"));
  EXPECT_FALSE(std::isnan(output.get(5)));
  EXPECT_TRUE(std::isnan(output.get(6)));
}

TEST(RotaryKernel, CompilesForOldAndNewGpus) {
  const std::array<Variant, 4> variants{{{DType::kBFloat16, DType::kBFloat16, kWidestRun, false},
                                         {DType::kFloat16, DType::kFloat32, kWidestRun, true},
                                         {DType::kFloat32, DType::kFloat16, 1, false},
                                         {DType::kBFloat16, DType::kFloat32, 1, true}}};
  for (const Variant& variant : variants) jit::expect_no_spills(source(variant, cards::kH100));
  jit::spread_over_cards(variants, [](const Variant& variant, const runtime::DeviceInfo& card) {
    jit::expect_compiles(source(variant, card));
  });
}

}  // namespace
}  // namespace keel::rotary::cuda
