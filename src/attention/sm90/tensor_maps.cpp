#include "attention/sm90/tensor_maps.h"

#include <array>
#include <numeric>
#include <utility>

#include "attention/cuda/launcher.h"
#include "base/dtype.h"
#include "runtime/tensor_map.h"

namespace keel::attention::sm90 {
namespace {

using device::kRaggedRows;

constexpr uint32_t kPanelColumns = 64;
constexpr int64_t kWrapBytes = int64_t{1} << 34;  // kRaggedRows times this is 2^64.

device::TensorMap ragged_map(const RaggedView& view, int heads, uint32_t rows) {
  return runtime::make_tensor_map(
      view.tensor,
      std::array<uint32_t, 5>{1, 1, static_cast<uint32_t>(heads), rows, kPanelColumns});
}

}  // namespace

RaggedView ragged_view(const TensorView& tensor) {
  const auto& sizes = tensor.sizes;
  // A dimension of size 1 may have any stride.
  const int64_t page_stride = sizes[0] == 1 ? 0 : tensor.strides[0];
  const int64_t row_stride = sizes[2] == 1 ? kPanelColumns : tensor.strides[2];
  const int64_t unit = std::gcd(page_stride, row_stride);
  const int64_t offsets = ((sizes[0] - 1) * page_stride + sizes[2] * row_stride) / unit + 1;
  return {.tensor = {.data = tensor.data,
                     .dtype = tensor.dtype,
                     .device = tensor.device,
                     .rank = 5,
                     .sizes = {kRaggedRows + 1, offsets, sizes[1], kRaggedRows, sizes[3]},
                     .strides = {kWrapBytes / size_of(tensor.dtype) - row_stride, unit,
                                 tensor.strides[1], row_stride, 1}},
          .page_step = page_stride / unit,
          .slot_step = row_stride / unit};
}

device::TensorMap tile_map(const TensorView& tensor, bool is_packed, Tiles tiles, int heads) {
  if (tensor.numel() == 0) return {};
  if (is_packed) return ragged_map(ragged_view(tensor), heads, tiles.rows);
  const std::array<uint32_t, 4> box{1, static_cast<uint32_t>(heads),
                                    device::rows_per_box(tiles.rows, tiles.period), kPanelColumns};
  return runtime::make_tensor_map(tensor, box, tiles.period);
}

bool has_page_map(const TensorView& pool) {
  return pool.numel() > 0 && !is_float8(pool.dtype) && runtime::tma_can_address(pool) &&
         pool.sizes[3] % chunk_elements(pool.dtype) == 0 &&
         std::in_range<int32_t>(ragged_view(pool).tensor.sizes[1]);
}

MappedPool map_pool(const TensorView& pool, int rows) {
  if (rows == 0) return {{{}, matrices_of(pool)}, 0, 0};
  const RaggedView view = ragged_view(pool);
  return {{ragged_map(view, /*heads=*/1, rows), matrices_of(pool)},
          static_cast<int>(view.page_step),
          static_cast<int>(view.slot_step)};
}

}  // namespace keel::attention::sm90
