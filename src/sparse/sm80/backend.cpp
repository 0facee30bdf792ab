#include "sparse/sm80/backend.h"

#include "base/arithmetic.h"
#include "jit/modules.h"
#include "sparse/cuda/operands.h"
#include "sparse/sm80/plan.h"
#include "sparse/sm80/source.h"

namespace keel::sparse::sm80 {
namespace {

// `input` is in whole chunks, and is not empty.
TensorView widened(const TensorView& input, const runtime::CallStream& stream) {
  const int64_t tokens = input.sizes[0];
  const int64_t padded = round_up(input.sizes[1], kRunColumns);
  const TensorView wide = scratch_rows(tokens, 2 * padded, stream);
  const WideningArguments arguments{matrix(input), matrix(wide), static_cast<int>(tokens),
                                    static_cast<int>(input.sizes[1])};
  const int64_t chunks = tokens * padded / kChunkBytes;
  jit::launch<widening_source>(input.dtype,
                               {.blocks = static_cast<unsigned>(ceil_div(chunks, kWideningThreads)),
                                .threads = kWideningThreads,
                                .starts_early = stream.info().overlaps_kernels()},
                               stream, &arguments);
  return wide;
}

}  // namespace

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context) {
  if (output.numel() == 0) return;
  const runtime::CallStream stream(output.device.index, context);
  const runtime::DeviceInfo& device = stream.info();
  const Shape shape = shape_of(linear, output);
  const Plan plan = plan_linear(shape, !linear.fast_accum, device);

  const PackedWeight weight = aligned(linear.weight, stream);
  TensorView input = in_whole_chunks(linear.input, stream);
  if (plan.design.method == Method::kWidenedAhead && shape.columns > 0) {
    input = widened(input, stream);
  }
  const LinearArguments arguments{
      .input = matrix(input),
      .values = matrix(weight.values),
      .meta = steps_of(weight.meta),
      .output = output.data,
      .output_format = format_of(output.dtype),
      .aligned_output = is_aligned(output.data) && shape.features % 4 == 0,
      .scaling = scaling_of(linear),
      .tokens = static_cast<int>(shape.tokens),
      .features = static_cast<int>(shape.features),
      .columns = static_cast<int>(shape.columns),
      .list = list_tiles(linear, output, plan.design.tiling.tokens(), stream),
      .token_tiles = plan.token_tiles,
      .feature_tiles = plan.feature_tiles};
  const LinearVariant variant{weight.values.dtype, linear.input.dtype, plan.design};
  jit::launch<linear_source>(
      variant,
      {.blocks = static_cast<unsigned>(plan.token_tiles) * plan.feature_tiles,
       .threads = static_cast<unsigned>(plan.design.tiling.threads()),
       .shared_bytes = static_cast<unsigned>(plan.design.shared_bytes()),
       .starts_early = device.overlaps_kernels()},
      stream, &arguments);
}

}  // namespace keel::sparse::sm80
