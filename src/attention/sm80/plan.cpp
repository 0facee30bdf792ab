#include "attention/sm80/plan.h"

#include <algorithm>
#include <array>
#include <span>

#include "attention/cuda/decode.h"
#include "attention/cuda/work_list.h"
#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"

namespace keel::attention::sm80 {
namespace {

constexpr int kWidthStep = 32;

// The first row that takes the width of a job's sums and fits in shared memory serves it.
struct Row {
  int most_width;
  Tiling tiling;  // {held, streamed, warps, stages}
};

// They are as large as registers allow, since a larger patch loads fewer operands for a product.
constexpr auto kOutputRows = std::to_array<Row>({
    {128, {128, 64, 4, 1}},
    {256, {128, 64, 8, 1}},
    {256, {128, 32, 8, 1}},
    {256, {64, 32, 4, 1}},
    {256, {64, 16, 4, 1}},
});

constexpr auto kKeyGradientRows = std::to_array<Row>({
    {128, {128, 64, 8, 2}},
    {256, {64, 32, 8, 2}},
    {256, {64, 16, 8, 1}},
    {512, {32, 32, 8, 1}},
    {512, {32, 16, 8, 1}},
});

constexpr auto kQueryGradientRows = std::to_array<Row>({
    {128, {128, 64, 8, 2}},
    {128, {128, 32, 8, 2}},
    {256, {64, 32, 4, 2}},
    {256, {64, 16, 4, 2}},
    {512, {32, 16, 4, 2}},
    {512, {32, 16, 4, 1}},
});

// Of the columns of dK and dV in float32, a warp has registers for so many.
constexpr int kFloat32Columns = 128;

// Small blocks share a multiprocessor, so that one's softmax runs under another's products. Above a
// width of 64 only one block of a backward kernel fits, so it is as large as shared memory allows.
std::array<Row, 7> float32_rows(Job job, int width) {
  const int columns = job == Job::kKeyGradient ? kFloat32Columns : kWidestSums;
  const auto warps_for_strip = static_cast<int>(job == Job::kOutput ? 1 : ceil_div(width, columns));
  const auto row = [&](int held, int streamed, int stages) {
    return Row{kMostHeadDim, {held, streamed, held / kStripRows * warps_for_strip, stages}};
  };
  const bool is_wide = width > kFloat32Columns;
  const int held = warps_for_strip > 2 ? 32 : 64;
  const int most_held = job != Job::kOutput && width > 64 && !is_wide ? 128 : held;
  const int most_streamed = is_wide ? 16 : 32;
  return {row(most_held, most_streamed, 2),
          row(held, most_streamed, 2),
          row(held, 16, 2),
          row(held, 16, 1),
          row(32, 16, 1),
          row(16, 16, 1),
          row(16, 8, 1)};
}

int shared_bytes(Job job, const Operands& operands, const Tiling& tiling) {
  return (operands.dtype == DType::kFloat32 ? float32_shared_bytes : half_shared_bytes)(
      job, tiling, operands.qk_width, operands.value_width);
}

Tiling first_that_fits(std::span<const Row> rows, Job job, const Operands& operands,
                       const runtime::DeviceInfo& device) {
  const auto found = std::ranges::find_if(rows, [&](const Row& row) {
    return operands.value_width <= row.most_width &&
           shared_bytes(job, operands, row.tiling) <= device.shared_bytes_per_block;
  });
  if (found == rows.end()) {
    fail("flex_attention: a block needs 99 KiB of shared memory, and the {} has {} bytes",
         device.name, device.shared_bytes_per_block);
  }
  return found->tiling;
}

}  // namespace

Variant plan_variant(const Problem& problem, Pass pass) {
  Operands operands =
      (pass == Pass::kForward ? forward_operands : backward_operands)(problem, kWidthStep);
  const bool is_float32 = operands.dtype == DType::kFloat32;
  // The warps of dK and of dV run the same code, and float32's output leaves through Q's buffer.
  const int widest = std::max(operands.qk_width, operands.value_width);
  if (pass == Pass::kBackward) operands.value_width = widest;
  if (pass == Pass::kBackward || is_float32) operands.qk_width = widest;

  Variant variant = variant_of(problem, pass, operands);
  // These kernels always scale first, find the greatest scores, and add in a fixed order.
  if (is_float32) variant.unmodified = variant.finds_max_scores = variant.deterministic = false;
  return variant;
}

bool sums_atomically(const Variant& variant) {
  return variant.operands.dtype != DType::kFloat32 && !variant.deterministic;
}

Tiling tiling_of(Job job, const Variant& variant, const runtime::DeviceInfo& device) {
  const Operands& operands = variant.operands;
  if (operands.dtype == DType::kFloat32) {
    return first_that_fits(float32_rows(job, operands.qk_width), job, operands, device);
  }
  constexpr std::array<std::span<const Row>, 3> kOfJob{kOutputRows, kQueryGradientRows,
                                                       kKeyGradientRows};
  return first_that_fits(kOfJob.at(static_cast<size_t>(job)), job, operands, device);
}

Plan plan_job(Job job, const Variant& variant, const Problem& problem,
              const runtime::DeviceInfo& device) {
  const Shape& shape = problem.shape;
  const Operands& operands = variant.operands;
  const Tiling tiling = tiling_of(job, variant, device);
  const bool holds_keys = job == Job::kKeyGradient;
  const int64_t bytes = (shape.head_dim + shape.value_dim) * size_of(operands.dtype);
  const int64_t sum_bytes = sums_atomically(variant) ? operands.qk_width * 4 : 0;
  WorkList work = plan_work_list(problem, holds_keys, tiling.shape(holds_keys),
                                 holds_keys ? shape.group() * (bytes + sum_bytes) : bytes, device);
  if (job == Job::kOutput) work.most_decoded = most_decoded_queries(problem);
  return {.tiling = tiling,
          .work = work,
          .launch = {.blocks = count_blocks(work),
                     .threads = static_cast<unsigned>(tiling.threads()),
                     .shared_bytes = static_cast<unsigned>(shared_bytes(job, operands, tiling))}};
}

}  // namespace keel::attention::sm80
