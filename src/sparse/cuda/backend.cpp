#include "sparse/cuda/backend.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "jit/modules.h"
#include "sparse/cuda/operands.h"
#include "sparse/cuda/source.h"

namespace keel::sparse::cuda {
namespace {

void launch_packing(Packing job, const TensorView& weight, const PackedWeight& packed, void* fault,
                    const runtime::Stream& stream) {
  const PackingArguments arguments{
      .weight = matrix(weight),
      .values = matrix(packed.values),
      .meta = {packed.meta.data, 0, 1},
      .fault = static_cast<unsigned long long*>(fault),
      .rows = static_cast<int>(weight.sizes[0]),
      .columns = static_cast<int>(weight.sizes[1]),
      .aligned = has_aligned_rows(weight) && weight.sizes[1] % kChunkBytes == 0};
  // A thread writes four bytes of positions.
  const auto blocks = static_cast<unsigned>(ceil_div(packed.meta.numel() / 4, kPackingThreads));
  jit::launch<packing_source>(job, {blocks, kPackingThreads}, stream, &arguments);
}

}  // namespace

std::optional<std::string> why_not(int64_t rows, int64_t columns,
                                   const runtime::DeviceInfo& device) {
  if (auto reason = runtime::why_no_tensor_cores(device)) return reason;
  // Positions are 32-bit in the kernels, with room for a tile's overhang. Addresses are 64-bit.
  constexpr int64_t kMostPositions = int64_t{1} << 30;
  if (std::max(rows, columns) > kMostPositions) {
    return fmt::format("extents must be at most {}, got {} and {}", kMostPositions, rows, columns);
  }
  return std::nullopt;
}

void quantize_rows(const TensorView& input, const TensorView& quantized, const TensorView& scale,
                   const Context& context) {
  quantize_as({}, input, quantized, scale, runtime::CallStream(input.device.index, context));
}

void quantize_kept(const TensorView& weight, const PackedWeight& packed, const TensorView& scale,
                   const Context& context) {
  quantize_as({.form = RowForm::kKept, .meta = static_cast<const unsigned char*>(packed.meta.data)},
              weight, packed.values, scale, runtime::CallStream(weight.device.index, context));
}

void quantize_as(const Reading& reading, const TensorView& input, const TensorView& quantized,
                 const TensorView& scale, const runtime::CallStream& stream) {
  if (quantized.sizes[0] == 0) return;
  const int64_t columns = quantized.sizes[1];
  const int64_t input_columns = reading.form == RowForm::kKept ? input.sizes[1] : columns;
  const QuantizeVariant variant{
      .input = input.dtype,
      .quantized = quantized.dtype,
      .aligned = has_aligned_rows(input) && is_aligned(quantized.data) && input_columns % 8 == 0,
      .form = reading.form};
  const QuantizeArguments arguments{.input = matrix(input),
                                    .sources = reading.sources,
                                    .meta = reading.meta,
                                    .quantized = static_cast<unsigned char*>(quantized.data),
                                    .scale = static_cast<float*>(scale.data),
                                    .columns = static_cast<int>(columns),
                                    .input_columns = static_cast<int>(input_columns)};
  constexpr int kColumnsPerWarp = 1024;  // What its registers hold.
  const int64_t warps = std::clamp<int64_t>(ceil_div(columns, kColumnsPerWarp), 1, 32);
  jit::launch<quantize_source>(variant,
                               {.blocks = static_cast<unsigned>(quantized.sizes[0]),
                                .threads = static_cast<unsigned>(warps * 32),
                                .starts_early = stream.info().overlaps_kernels()},
                               stream, &arguments);
}

void compress(const TensorView& weight, const PackedWeight& packed,
              const std::optional<TensorView>& fault, const Context& context) {
  static_assert(kNoFault == -1, "the kernel takes the unsigned minimum");
  const runtime::CallStream stream(weight.device.index, context);
  if (fault) runtime::fill_bytes(fault->data, 0xff, sizeof(int64_t), stream);
  if (weight.numel() == 0) return;
  require(is_aligned(packed.values.data) && is_aligned(packed.meta.data),
          "compress: outputs on a GPU must be aligned to 16 bytes, got addresses {} and {}",
          packed.values.data, packed.meta.data);
  launch_packing(Packing::kCompress, weight, packed, data_of(fault), stream);
}

void decompress(const PackedWeight& packed, const TensorView& weight, const Context& context) {
  if (weight.numel() == 0) return;
  const runtime::CallStream stream(weight.device.index, context);
  launch_packing(Packing::kDecompress, weight, aligned(packed, stream), nullptr, stream);
}

void apply_pattern(const TensorView& weight, const TensorView& meta, const TensorView& output,
                   const Context& context) {
  if (weight.numel() == 0) return;
  const runtime::CallStream stream(weight.device.index, context);
  const PatternArguments arguments{
      .weight = matrix(weight),
      .meta = static_cast<const unsigned char*>(meta.data),
      .output = output.data,
      .rows = static_cast<int>(weight.sizes[0]),
      .columns = static_cast<int>(weight.sizes[1]),
      .aligned = has_aligned_rows(weight) && is_aligned(output.data) && weight.sizes[1] % 8 == 0};
  const int64_t blocks =
      ceil_div(weight.sizes[0], kPatternRows) * ceil_div(weight.sizes[1], kStepColumns);
  jit::launch<pattern_source>(static_cast<int>(size_of(weight.dtype)),
                              {static_cast<unsigned>(blocks), kPackingThreads}, stream, &arguments);
}

void check_width(device::Operator op, const PackedWeight& packed, int64_t columns,
                 const Context& context) {
  const runtime::CallStream stream(packed.values.device.index, context);
  const WidthArguments arguments{.values = matrix(packed.values),
                                 .meta = matrix(packed.meta),
                                 .rows = static_cast<int>(packed.values.sizes[0]),
                                 .columns = static_cast<int>(columns),
                                 .faults = runtime::fault_log(stream.device, op)};
  const auto blocks = static_cast<unsigned>(ceil_div(arguments.rows, kPackingThreads));
  jit::launch<packing_source>(Packing::kCheckWidth, {blocks, kPackingThreads}, stream, &arguments);
}

}  // namespace keel::sparse::cuda
