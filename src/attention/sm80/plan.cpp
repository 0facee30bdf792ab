#include "attention/sm80/plan.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention::sm80 {
namespace {

// Each is {width, held, streamed, warps, stages}, and the first of its width that fits is taken.
// They are as large as registers allow, since a larger patch loads fewer operands for a product.
constexpr auto kOutputTilings = std::to_array<Tiling>({
    {64, 128, 64, 4, 1},
    {128, 128, 64, 4, 1},
    {256, 128, 64, 8, 1},
    {256, 128, 32, 8, 1},
});

constexpr auto kKeyGradientTilings = std::to_array<Tiling>({
    {64, 128, 64, 8, 2},
    {128, 128, 64, 8, 2},
    {128, 64, 32, 8, 2},
    {256, 64, 32, 8, 2},
    {256, 64, 16, 8, 1},
});

constexpr auto kQueryGradientTilings = std::to_array<Tiling>({
    {64, 128, 64, 8, 2},
    {128, 128, 64, 8, 2},
    {128, 128, 32, 8, 2},
    {256, 64, 32, 4, 2},
    {256, 64, 16, 4, 2},
});

// Of the columns of dK and dV in float32, a warp has registers for so many.
constexpr int kFloat32Columns = 128;

// Above 128, each half of it is a whole number of the products' steps.
int float32_width(int64_t elements) {
  const int64_t step = elements <= kFloat32Columns ? 32 : 64;
  return static_cast<int>(round_up(elements, step));
}

int shared_bytes(Job job, DType dtype, const Tiling& tiling) {
  return dtype == DType::kFloat32 ? float32_shared_bytes(job, tiling)
                                  : half_shared_bytes(job, tiling);
}

// Small blocks share a multiprocessor, so that one's softmax runs under another's products. Above a
// width of 64 only one block of a backward kernel fits, so it is as large as shared memory allows.
std::array<Tiling, 5> float32_tilings(Job job, int width) {
  const bool is_wide = width > kFloat32Columns;
  const auto tiling = [&](int held, int streamed, int stages) {
    const int warps_for_strip = is_wide && job == Job::kKeyGradient ? 2 : 1;
    return Tiling{width, held, streamed, held / kStripRows * warps_for_strip, stages};
  };
  const int most_held = job != Job::kOutput && width > 64 && !is_wide ? 128 : 64;
  const int most_streamed = is_wide ? 16 : 32;
  return {tiling(most_held, most_streamed, 2), tiling(64, most_streamed, 2), tiling(64, 16, 2),
          tiling(64, 16, 1), tiling(32, 16, 1)};
}

Tiling first_that_fits(std::span<const Tiling> tilings, Job job, const Variant& variant,
                       const runtime::DeviceInfo& device) {
  const auto found = std::ranges::find_if(tilings, [&](const Tiling& tiling) {
    return tiling.width == variant.head_dim &&
           shared_bytes(job, variant.dtype, tiling) <= device.shared_bytes_per_block;
  });
  if (found == tilings.end()) {
    fail("flex_attention: a block needs 99 KiB of shared memory, and the {} has {} bytes",
         device.name, device.shared_bytes_per_block);
  }
  return *found;
}

// How many slices can be swept at once with all that they stream in L2.
int64_t slices_in_l2(Job job, const Variant& variant, const Shape& shape,
                     const runtime::DeviceInfo& device) {
  const int64_t group = shape.group();
  const int64_t row_bytes = (shape.head_dim + shape.value_dim) * size_of(variant.dtype);
  const int64_t sum_bytes = sums_atomically(variant) ? variant.head_dim * 4 : 0;
  const int64_t bytes = job == Job::kKeyGradient ? group * shape.queries * (row_bytes + sum_bytes)
                                                 : shape.keys * row_bytes;
  return key_heads_in_l2(bytes, device) * (job == Job::kKeyGradient ? 1 : group);
}

}  // namespace

Variant plan_variant(const Problem& problem, Pass pass) {
  const Variant variant = variant_of(problem, pass);
  if (variant.dtype != DType::kFloat32) return variant;
  return {.pass = pass,
          .dtype = DType::kFloat32,
          .head_dim = float32_width(std::max(problem.shape.head_dim, problem.shape.value_dim)),
          .blocks = variant.blocks,
          .drops = variant.drops,
          .sums_exactly = variant.sums_exactly};
}

bool sums_atomically(const Variant& variant) {
  return variant.dtype != DType::kFloat32 && !variant.takes_turns;
}

Tiling tiling_of(Job job, const Variant& variant, const runtime::DeviceInfo& device) {
  if (variant.dtype == DType::kFloat32) {
    return first_that_fits(float32_tilings(job, variant.head_dim), job, variant, device);
  }
  constexpr std::array<std::span<const Tiling>, 3> kOfJob{kOutputTilings, kQueryGradientTilings,
                                                          kKeyGradientTilings};
  return first_that_fits(kOfJob.at(static_cast<size_t>(job)), job, variant, device);
}

Plan plan_job(Job job, const Variant& variant, const Shape& shape,
              const runtime::DeviceInfo& device) {
  const Tiling tiling = tiling_of(job, variant, device);
  const bool holds_keys = job == Job::kKeyGradient;
  const int64_t slices = shape.batch * (holds_keys ? shape.key_heads : shape.heads);
  const int64_t tiles = ceil_div(holds_keys ? shape.keys : shape.queries, tiling.held);
  const int64_t round = std::min(slices, slices_in_l2(job, variant, shape, device));
  return {
      .tiling = tiling,
      .schedule = {nullptr, static_cast<int>(slices), static_cast<int>(tiles),
                   static_cast<int>(round)},
      .launch = {.blocks = static_cast<unsigned>(slices * tiles),
                 .threads = static_cast<unsigned>(tiling.threads()),
                 .shared_bytes = static_cast<unsigned>(shared_bytes(job, variant.dtype, tiling))}};
}

}  // namespace keel::attention::sm80
