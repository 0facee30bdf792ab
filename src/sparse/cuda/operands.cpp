#include "sparse/cuda/operands.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "jit/modules.h"
#include "runtime/tensor_map.h"
#include "sparse/cuda/source.h"

namespace keel::sparse::cuda {
namespace {

constexpr double kSpread = 1;  // 0.6 fits Poisson's, but real routers are less even.

Vector vector(const TensorView& tensor) { return {tensor.data, tensor.strides[0]}; }

TensorView copied(const TensorView& bytes, const runtime::CallStream& stream) {
  TensorView copy = scratch_rows(bytes.sizes[0], bytes.sizes[1], stream);
  copy.dtype = bytes.dtype;
  const CopyArguments arguments{matrix(bytes), matrix(copy), static_cast<int>(bytes.sizes[1])};
  jit::launch<packing_source>(
      Packing::kCopy, {static_cast<unsigned>(bytes.sizes[0]), kPackingThreads}, stream, &arguments);
  return copy;
}

}  // namespace

// A group's tokens are about Poisson's. A logistic curve stands in for the chance that they reach
// a further tile.
int64_t Shape::likely_tiles(int64_t tile_tokens) const {
  if (groups == 1) return ceil_div(tokens, tile_tokens);
  const double mean = static_cast<double>(tokens) / static_cast<double>(groups);
  const auto width = static_cast<double>(tile_tokens);
  const double nearest = std::max(std::round(mean / width), 1.0);
  const double beyond = 1 / (1 + std::exp((nearest * width - mean) / (kSpread * std::sqrt(mean))));
  const double tiles = (nearest - std::exp(-mean) + beyond) * static_cast<double>(groups);
  return std::clamp<int64_t>(std::llround(tiles), 1, most_tiles(tile_tokens));
}

// A single row may come with any stride, which would misalign the guarded accesses past it.
Matrix matrix(const TensorView& tensor) {
  return {tensor.data, tensor.sizes[0] == 1 ? 0 : tensor.strides[0], tensor.strides[1]};
}

Matrix steps_of(const TensorView& meta) { return {meta.data, meta.sizes[0] * kChunkBytes, 1}; }

Format format_of(DType dtype) {
  if (dtype == DType::kFloat32) return Format::kFloat32;
  return dtype == DType::kFloat16 ? Format::kFloat16 : Format::kBFloat16;
}

Scaling scaling_of(const Linear& linear) {
  return {.input_scale = vector(linear.input_scale),
          .weight_scale = vector(linear.weight_scale),
          .bias = linear.bias ? vector(*linear.bias) : Vector{},
          .bias_format = linear.bias ? format_of(linear.bias->dtype) : Format::kNone};
}

bool is_aligned(const void* data) { return is_aligned_to(kChunkBytes, data); }

// TMA asks the same of a matrix, so one rule serves every card.
bool has_aligned_rows(const TensorView& tensor) { return runtime::tma_can_address(tensor); }

TensorView scratch_rows(int64_t rows, int64_t columns, const runtime::CallStream& stream) {
  const int64_t stride = round_up(columns, kChunkBytes);
  return {.data = stream.allocate(checked_product({rows, stride})),
          .dtype = DType::kUInt8,
          .device = {Device::Kind::kCuda, stream.device},
          .rank = 2,
          .sizes = {rows, columns},
          .strides = {stride, 1}};
}

TensorView with_aligned_rows(const TensorView& bytes, const runtime::CallStream& stream) {
  return bytes.numel() == 0 || has_aligned_rows(bytes) ? bytes : copied(bytes, stream);
}

TensorView in_whole_chunks(const TensorView& bytes, const runtime::CallStream& stream) {
  const bool is_ragged = bytes.numel() > 0 && bytes.sizes[1] % kChunkBytes != 0;
  return is_ragged ? copied(bytes, stream) : with_aligned_rows(bytes, stream);
}

PackedWeight aligned(const PackedWeight& packed, const runtime::CallStream& stream) {
  const TensorView& meta = packed.meta;
  const bool in_order =
      is_aligned(meta.data) && meta.strides[0] == meta.sizes[1] && meta.strides[1] == 1;
  return {with_aligned_rows(packed.values, stream),
          meta.numel() == 0 || in_order ? meta : copied(meta, stream)};
}

TileList list_tiles(const Linear& linear, const TensorView& output, int tile_tokens,
                    const runtime::CallStream& stream) {
  if (!linear.offsets) return {};
  const Shape shape = shape_of(linear, output);
  const int64_t room = shape.most_tiles(tile_tokens);
  auto* tiles = stream.allocate<TokenTile>((room + 1) * int64_t{sizeof(TokenTile)});
  const GroupArguments arguments{
      .offsets = vector(*linear.offsets),
      .list = {tiles, &tiles[room].first},
      .output = output.data,
      .output_bytes = output.numel() * size_of(output.dtype),
      .groups = static_cast<int>(shape.groups),
      .tokens = static_cast<int>(shape.tokens),
      .tile_tokens = tile_tokens,
      .faults = runtime::fault_log(stream.device, device::Operator::kScaledLinear)};
  jit::launch<groups_source>(
      std::monostate{},
      {.threads = kPackingThreads, .starts_early = stream.info().overlaps_kernels()}, stream,
      &arguments);
  return arguments.list;
}

}  // namespace keel::sparse::cuda
