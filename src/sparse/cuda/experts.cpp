#include "sparse/experts.h"

#include <string_view>

#include "base/argument.h"
#include "base/backend.h"
#include "jit/modules.h"
#include "sparse/cuda/backend.h"
#include "sparse/cuda/operands.h"
#include "sparse/cuda/source.h"
#include "sparse/packing.h"

namespace keel::sparse {
namespace {

using namespace cuda;

constexpr std::string_view kOp = "SparseExperts";

Choices validated_choices(const TensorView& choices, int64_t experts) {
  const Argument argument(kOp, "top_k_index", choices);
  argument.has_dimensions(2, "[tokens, top_k]").has_dtype(DType::kInt64).is_contiguous();
  if (choices.device.kind != Device::Kind::kCuda) argument.reject("be on a GPU, got the CPU");
  require(experts > 0, "{}: there must be an expert, got {}", kOp, experts);
  require_backend(kOp, "GPU",
                  why_not(choices.numel(), experts, runtime::device_info(choices.device.index)));
  return {static_cast<const long long*>(choices.data), static_cast<int>(choices.sizes[1]),
          static_cast<int>(experts)};
}

TensorView scratch(DType dtype, std::initializer_list<int64_t> sizes,
                   const runtime::CallStream& stream) {
  TensorView tensor{.dtype = dtype,
                    .device = {Device::Kind::kCuda, stream.device},
                    .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, tensor.sizes.begin());
  tensor.data = stream.allocate(checked_product({set_contiguous_strides(tensor), size_of(dtype)}));
  return tensor;
}

// Quantises the rows of `input` that `reading` describes, and multiplies each by its expert.
TensorView project(const TensorView& input, const Reading& reading, const Projection& projection,
                   const Routes& routes, int64_t features, const Context& context) {
  const runtime::CallStream stream(input.device.index, context);
  const int64_t rows = routes.sources.sizes[0];
  const int64_t columns = input.sizes[1] / (reading.form == RowForm::kGated ? 2 : 1);
  const Linear linear{.input = scratch(DType::kFloat8E4M3, {rows, columns}, stream),
                      .input_scale = scratch(DType::kFloat32, {rows}, stream),
                      .weight = projection.weight,
                      .weight_scale = projection.weight_scale,
                      .bias = {},
                      .fast_accum = projection.fast_accum,
                      .offsets = routes.offsets};
  const TensorView output = scratch(input.dtype, {rows, features}, stream);
  quantize_as(reading, input, linear.input, linear.input_scale, stream);
  scaled_linear(linear, output, context);
  return output;
}

}  // namespace

void route(const TensorView& choices, const Routes& routes, const Context& context) {
  Argument(kOp, "offsets", routes.offsets).has_dimensions(1, "[experts]");
  const int64_t experts = routes.offsets.sizes[0];
  const Choices chosen = validated_choices(choices, experts);
  const auto ints = [&](const TensorView& list, int64_t size) {
    Argument(kOp, "a route", list)
        .has_dtype(DType::kInt32)
        .has_shape({size})
        .is_on(choices.device)
        .is_contiguous();
    return static_cast<int*>(list.data);
  };
  const runtime::CallStream stream(choices.device.index, context);
  const RouteArguments arguments{
      .choices = chosen,
      .offsets = ints(routes.offsets, experts),
      .sources = ints(routes.sources, choices.numel()),
      .places = ints(routes.places, choices.numel()),
      .rows = static_cast<int>(choices.numel()),
      .faults = runtime::fault_log(stream.device, device::Operator::kExperts)};
  jit::launch<route_source>(std::monostate{},
                            {.blocks = static_cast<unsigned>(experts),
                             .threads = kRouteThreads,
                             .starts_early = stream.info().overlaps_kernels()},
                            stream, &arguments);
}

void run_experts(const Experts& experts, const TensorView& output, const Context& context) {
  const TensorView& input = experts.input;
  const Choices chosen = validated_choices(experts.choices, experts.count);
  const Device device = experts.choices.device;
  Argument(kOp, "hidden_states", input)
      .has_dimensions(2, "[tokens, hidden]")
      .has_dtype_in(kWideFloats)
      .has_shape({experts.choices.sizes[0], input.sizes[1]})
      .is_on(device);
  Argument(kOp, "top_k_weights", experts.weights)
      .has_dtype_in(kWideFloats)
      .has_shape(sizes_of(experts.choices))
      .is_on(device)
      .is_contiguous();
  Argument(kOp, "the output", output)
      .has_dtype(input.dtype)
      .has_shape(sizes_of(input))
      .is_on(device)
      .is_contiguous();
  if (output.numel() == 0) return;
  require(is_aligned(output.data), "{}: the output must be aligned to 16 bytes, got address {}",
          kOp, output.data);

  const runtime::CallStream stream(device.index, context);
  const int64_t rows = experts.choices.numel();
  const int64_t hidden = input.sizes[1];
  const Routes routes{scratch(DType::kInt32, {experts.count}, stream),
                      scratch(DType::kInt32, {rows}, stream),
                      scratch(DType::kInt32, {rows}, stream)};
  route(experts.choices, routes, context);
  const TensorView gate_up = project(input, {.sources = static_cast<int*>(routes.sources.data)},
                                     experts.gate_up, routes, 2 * experts.inner, context);
  const TensorView down =
      project(gate_up, {.form = RowForm::kGated}, experts.down, routes, hidden, context);

  const MixArguments arguments{.choices = chosen,
                               .weights = experts.weights.data,
                               .places = static_cast<int*>(routes.places.data),
                               .rows = down.data,
                               .output = output.data,
                               .features = static_cast<int>(hidden)};
  const int64_t blocks = input.sizes[0] * ceil_div(hidden / kGroupRowMultiple, kMixThreads);
  jit::launch<mix_source>(std::pair(input.dtype, experts.weights.dtype),
                          {.blocks = static_cast<unsigned>(blocks),
                           .threads = kMixThreads,
                           .starts_early = stream.info().overlaps_kernels()},
                          stream, &arguments);
}

}  // namespace keel::sparse
