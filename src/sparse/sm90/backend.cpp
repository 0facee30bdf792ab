#include "sparse/sm90/backend.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "runtime/tensor_map.h"
#include "sparse/cuda/operands.h"
#include "sparse/sm90/plan.h"
#include "sparse/sm90/source.h"

namespace keel::sparse::sm90 {
namespace {

// Maps have rank 3 so that the positions, which are stored step by step, can use the same loads.
device::TensorMap box_map(TensorView tensor, std::array<int64_t, 3> sizes,
                          std::array<int64_t, 3> strides, int rows, int columns) {
  if (tensor.numel() == 0) return {};
  tensor.rank = 3;
  std::ranges::copy(sizes, tensor.sizes.begin());
  std::ranges::copy(strides, tensor.strides.begin());
  return runtime::make_tensor_map(
      tensor, std::array{1U, static_cast<uint32_t>(rows), static_cast<uint32_t>(columns)});
}

device::TensorMap box_map(const TensorView& tensor, int rows, int columns) {
  return box_map(tensor, {1, tensor.sizes[0], tensor.sizes[1]}, {0, tensor.strides[0], 1}, rows,
                 columns);
}

device::TensorMap meta_map(const TensorView& meta, int features) {
  constexpr int kRowBytes = 128;  // The positions of eight features for one step.
  const int64_t rows = meta.sizes[0] / 8;
  return box_map(meta, {meta.sizes[1] / kChunkBytes, rows, kRowBytes},
                 {rows * kRowBytes, kRowBytes, 1}, features / 8, kRowBytes);
}

}  // namespace

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context) {
  if (output.numel() == 0) return;
  const runtime::CallStream stream(output.device.index, context);
  const Shape shape = shape_of(linear, output);
  const Plan plan = plan_linear(shape, !linear.fast_accum, stream.info());
  const Tiling& tiling = plan.tiling;
  const LinearVariant variant{.weight = linear.weight.values.dtype,
                              .input = linear.input.dtype,
                              .output = output.dtype,
                              .tiling = tiling,
                              .accurate = !linear.fast_accum,
                              .tma_store = size_of(output.dtype) == 2 &&
                                           runtime::tma_can_address(output) &&
                                           can_store_by_tma(tiling)};

  const PackedWeight weight = aligned(linear.weight, stream);
  const LinearArguments arguments{
      .input = box_map(with_aligned_rows(linear.input, stream), tiling.tokens / tiling.multicast,
                       kStepColumns),
      .values = box_map(weight.values, tiling.features(), kStepColumns / 2),
      .meta = meta_map(weight.meta, tiling.features()),
      .output_map =
          variant.tma_store ? box_map(output, kStoreTokens, kSlabRows) : device::TensorMap{},
      .value_lines = matrix(weight.values),
      .meta_lines = steps_of(weight.meta),
      .output = output.data,
      .scaling = scaling_of(linear),
      .tokens = static_cast<int>(shape.tokens),
      .features = static_cast<int>(shape.features),
      .steps = static_cast<int>(ceil_div(shape.columns, kStepColumns)),
      .token_tiles = plan.token_tiles,
      .feature_tiles = plan.feature_tiles};
  jit::launch<linear_source>(variant,
                             {.blocks = static_cast<unsigned>(plan.grid),
                              .threads = static_cast<unsigned>(tiling.threads()),
                              .shared_bytes = static_cast<unsigned>(tiling.shared_bytes()),
                              .cluster = static_cast<unsigned>(tiling.cluster()),
                              .starts_early = true},
                             stream, &arguments);
}

}  // namespace keel::sparse::sm90
