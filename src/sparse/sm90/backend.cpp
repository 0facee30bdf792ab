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
  if (tensor.numel() == 0 || rows == 0) return {};  // No load will use it.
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

// The operands are aligned.
void launch(const Plan& plan, int64_t first_feature, const Linear& linear, const TensorView& output,
            const runtime::CallStream& stream) {
  const Shape shape = shape_of(linear, output);
  const Tiling& tiling = plan.tiling;
  const PackedWeight& weight = linear.weight;
  const LinearVariant variant{.weight = weight.values.dtype,
                              .input = linear.input.dtype,
                              .output = output.dtype,
                              .tiling = tiling,
                              .accurate = !linear.fast_accum || tiling.slabs > 1,
                              .tma_store = size_of(output.dtype) == 2 &&
                                           runtime::tma_can_address(output) && tiling.splits == 1};
  const auto last_tokens = static_cast<int>(shape.tokens % tiling.tokens);
  const LinearArguments arguments{
      .input = box_map(linear.input, shape.tokens > last_tokens ? tiling.tokens : 0, kStepColumns),
      .last_input = box_map(linear.input, last_tokens, kStepColumns),
      .values = box_map(weight.values, tiling.features(), kStepColumns / 2),
      .meta = meta_map(weight.meta, tiling.features()),
      .output_map = box_map(output, variant.tma_store ? tiling.box_tokens() : 0, kSlabRows),
      .value_lines = matrix(weight.values),
      .meta_lines = steps_of(weight.meta),
      .output = output.data,
      .scaling = scaling_of(linear),
      .tokens = static_cast<int>(shape.tokens),
      .last_tokens = last_tokens,
      .features = static_cast<int>(shape.features),
      .steps = static_cast<int>(ceil_div(shape.columns, kStepColumns)),
      .list = list_tiles(linear, output, tiling.tokens, stream),
      .token_tiles = plan.token_tiles,
      .feature_tiles = plan.feature_tiles,
      .first_feature = static_cast<int>(first_feature)};
  jit::launch<linear_source>(variant,
                             {.blocks = static_cast<unsigned>(plan.grid),
                              .threads = static_cast<unsigned>(tiling.threads()),
                              .shared_bytes = static_cast<unsigned>(tiling.shared_bytes()),
                              .cluster = static_cast<unsigned>(tiling.splits),
                              .starts_early = true},
                             stream, &arguments);
}

}  // namespace

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context) {
  if (output.numel() == 0) return;
  const runtime::CallStream stream(output.device.index, context);
  Linear ready = linear;
  ready.weight = aligned(linear.weight, stream);
  ready.input = with_aligned_rows(linear.input, stream);
  for (Shape rest = shape_of(linear, output); rest.features > 0;) {
    const Plan plan = plan_linear(rest, !linear.fast_accum, stream.info());
    launch(plan, output.sizes[1] - rest.features, ready, output, stream);
    rest.features -= int64_t{plan.feature_tiles} * plan.tiling.features();
  }
}

}  // namespace keel::sparse::sm90
