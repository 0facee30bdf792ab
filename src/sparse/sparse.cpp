// The public functions: validate, then hand the call to the back end of the tensors' device.
#include "keel/sparse.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "base/argument.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "sparse/cpu/backend.h"
#include "sparse/experts.h"
#include "sparse/masters.h"
#include "sparse/packing.h"

#if KEEL_WITH_CUDA
#include "runtime/device_info.h"
#include "sparse/cuda/backend.h"
#include "sparse/sm80/backend.h"
#include "sparse/sm90/backend.h"
#endif

namespace keel::sparse {
namespace {

constexpr std::array kFloat8{DType::kFloat8E4M3, DType::kFloat8E5M2};

struct Backend {
  decltype(&cpu::quantize_rows) quantize_rows;
  decltype(&cpu::compress) compress;
  decltype(&cpu::decompress) decompress;
  decltype(&cpu::apply_pattern) apply_pattern;
  decltype(&cpu::scaled_linear) scaled_linear;
  decltype(&cpu::check_width) check_last_values;

  // The packed shapes fit up to 32 widths, so only the values show that `columns` is too few.
  void check_width(device::Operator op, const PackedWeight& packed, int64_t columns,
                   const Context& context) const {
    if (packed.values.numel() == 0 || columns == 2 * values_per_row(columns)) return;
    check_last_values(op, packed, columns, context);
  }
};

Backend backend_for(std::string_view op, Device device, [[maybe_unused]] int64_t rows,
                    [[maybe_unused]] int64_t columns) {
  if (device.kind == Device::Kind::kCpu) {
    return {cpu::quantize_rows, cpu::compress,      cpu::decompress,
            cpu::apply_pattern, cpu::scaled_linear, cpu::check_width};
  }
#if KEEL_WITH_CUDA
  const runtime::DeviceInfo& gpu = runtime::device_info(device.index);
  require_backend(op, "GPU", cuda::why_not(rows, columns, gpu));
  return {cuda::quantize_rows,
          cuda::compress,
          cuda::decompress,
          cuda::apply_pattern,
          gpu.is_hopper() ? sm90::scaled_linear : sm80::scaled_linear,
          cuda::check_width};
#else
  reject_without_cuda(op, device);
#endif
}

void validate_scale(std::string_view op, const TensorView& scale, int64_t rows, Device device) {
  Argument(op, "the scale", scale)
      .has_dtype(DType::kFloat32)
      .has_shape({rows})
      .is_on(device)
      .is_contiguous();
}

void validate_meta(std::string_view op, const TensorView& meta, int64_t rows, int64_t columns,
                   Device device) {
  Argument(op, "meta", meta)
      .has_dtype(DType::kUInt8)
      .has_shape({meta_rows(rows), meta_columns(columns)})
      .is_on(device);
}

// Returns the weight's rows.
int64_t validate_packed(std::string_view op, const PackedWeight& packed, int64_t in_features,
                        Device device) {
  const Argument values(op, "values", packed.values);
  values.has_dimensions(2, "[out_features, kept values]").has_dtype_in(kFloat8).is_on(device);
  if (values.sizes()[1] != values_per_row(in_features)) {
    values.reject("have {} columns for {} input features, got shape {}",
                  values_per_row(in_features), in_features, values.sizes());
  }
  validate_meta(op, packed.meta, values.sizes()[0], in_features, device);
  return values.sizes()[0];
}

// Returns each group's share of the weight's rows.
int64_t validate_groups(std::string_view op, const TensorView& offsets, int64_t rows,
                        Device device) {
  const Argument argument(op, "offsets", offsets);
  argument.has_dimensions(1, "[groups]").has_dtype(DType::kInt32).is_on(device);
  const int64_t groups = offsets.sizes[0];
  if (groups == 0 || rows % (groups * kGroupRowMultiple) != 0) {
    argument.reject("give each group a multiple of {} of the weight's {} rows, got {} groups",
                    kGroupRowMultiple, rows, groups);
  }
  return rows / groups;
}

}  // namespace

void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context) {
  constexpr std::string_view kOp = "quantize_rows";
  Argument(kOp, "the input", input).has_dimensions(2, "[rows, columns]").has_dtype_in(kWideFloats);
  const int64_t rows = input.sizes[0];
  const int64_t columns = input.sizes[1];
  Argument(kOp, "the result", quantized)
      .has_dtype_in(kFloat8)
      .has_shape({rows, columns})
      .is_on(input.device)
      .is_contiguous();
  validate_scale(kOp, scale, rows, input.device);
  backend_for(kOp, input.device, rows, columns).quantize_rows(input, quantized, scale, context);
}

void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context) {
  constexpr std::string_view kOp = "compress";
  Argument(kOp, "weight", weight)
      .has_dimensions(2, "[out_features, in_features]")
      .has_dtype_in(kFloat8);
  const int64_t rows = weight.sizes[0];
  const int64_t columns = weight.sizes[1];
  validate_packed(kOp, packed, columns, weight.device);
  Argument(kOp, "values", packed.values)
      .has_dtype(weight.dtype)
      .has_shape({rows, values_per_row(columns)})
      .is_contiguous();
  Argument(kOp, "meta", packed.meta).is_contiguous();
  if (fault) {
    const Argument argument(kOp, "fault", *fault);
    argument.has_dtype(DType::kInt64).is_on(weight.device);
    if (fault->numel() != 1) argument.reject("have one element, got shape {}", argument.sizes());
  }
  backend_for(kOp, weight.device, rows, columns).compress(weight, packed, fault, context);
}

void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context) {
  constexpr std::string_view kOp = "decompress";
  const Argument result(kOp, "the weight", weight);
  result.has_dimensions(2, "[out_features, in_features]");
  const int64_t columns = weight.sizes[1];
  const Device device = packed.values.device;
  const int64_t rows = validate_packed(kOp, packed, columns, device);
  result.has_dtype(packed.values.dtype).has_shape({rows, columns}).is_on(device).is_contiguous();
  const Backend backend = backend_for(kOp, device, rows, columns);
  backend.decompress(packed, weight, context);
  backend.check_width(device::Operator::kDecompress, packed, columns, context);
}

void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context) {
  constexpr std::string_view kOp = "apply_pattern";
  Argument(kOp, "weight", weight)
      .has_dimensions(2, "[out_features, in_features]")
      .has_dtype_in(kWideFloats);
  const int64_t rows = weight.sizes[0];
  const int64_t columns = weight.sizes[1];
  validate_meta(kOp, meta, rows, columns, weight.device);
  Argument(kOp, "meta", meta).is_contiguous();
  Argument(kOp, "the result", output)
      .has_dtype(weight.dtype)
      .has_shape({rows, columns})
      .is_on(weight.device)
      .is_contiguous();
  backend_for(kOp, weight.device, rows, columns).apply_pattern(weight, meta, output, context);
}

void quantize_kept(const TensorView& weight, const PackedWeight& packed, const TensorView& scale,
                   [[maybe_unused]] const Context& context) {
  constexpr std::string_view kOp = "TrainableSparseLinear";
  const Argument argument(kOp, "weight", weight);
  argument.has_dimensions(2, "[out_features, in_features]").has_dtype_in(kWideFloats);
  if (weight.device.kind != Device::Kind::kCuda) argument.reject("be on a GPU, got the CPU");
  const int64_t rows = weight.sizes[0];
  const int64_t columns = weight.sizes[1];
  Argument(kOp, "values", packed.values).has_shape({rows, values_per_row(columns)}).is_contiguous();
  validate_packed(kOp, packed, columns, weight.device);
  Argument(kOp, "meta", packed.meta).is_contiguous();
  validate_scale(kOp, scale, rows, weight.device);
#if KEEL_WITH_CUDA
  require_backend(kOp, "GPU",
                  cuda::why_not(rows, columns, runtime::device_info(weight.device.index)));
  cuda::quantize_kept(weight, packed, scale, context);
#else
  reject_without_cuda(kOp, weight.device);
#endif
}

void scaled_linear(const Linear& linear, const TensorView& output, const Context& context) {
  constexpr std::string_view kOp = "scaled_linear";
  Argument(kOp, "input", linear.input)
      .has_dimensions(2, "[tokens, in_features]")
      .has_dtype_in(kFloat8);
  const int64_t tokens = linear.input.sizes[0];
  const int64_t in_features = linear.input.sizes[1];
  const Device device = linear.input.device;
  const int64_t rows = validate_packed(kOp, linear.weight, in_features, device);
  const int64_t out_features =
      linear.offsets ? validate_groups(kOp, *linear.offsets, rows, device) : rows;
  Argument(kOp, "input_scale", linear.input_scale)
      .has_dtype(DType::kFloat32)
      .has_shape({tokens})
      .is_on(device);
  Argument(kOp, "weight_scale", linear.weight_scale)
      .has_dtype(DType::kFloat32)
      .has_shape({rows})
      .is_on(device);
  if (linear.bias) {
    Argument(kOp, "bias", *linear.bias).has_dtype_in(kWideFloats).has_shape({rows}).is_on(device);
  }
  Argument(kOp, "the output", output)
      .has_dtype_in(kWideFloats)
      .has_shape({tokens, out_features})
      .is_on(device)
      .is_contiguous();
  const Backend backend = backend_for(kOp, device, std::max(tokens, rows), in_features);
  backend.scaled_linear(linear, output, context);
  backend.check_width(device::Operator::kScaledLinear, linear.weight, in_features, context);
}

#if !KEEL_WITH_CUDA
void route(const TensorView& choices, const Routes& /*routes*/, const Context& /*context*/) {
  reject_without_cuda("SparseExperts", choices.device);
}

void run_experts(const Experts& /*experts*/, const TensorView& output, const Context& /*context*/) {
  reject_without_cuda("SparseExperts", output.device);
}
#endif

}  // namespace keel::sparse
