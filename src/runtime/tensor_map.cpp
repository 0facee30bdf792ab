#include "runtime/tensor_map.h"

#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/view.h"
#include "runtime/driver.h"

namespace keel::runtime {
namespace {

// The limits of cuTensorMapEncodeTiled.
constexpr int kMostDimensions = 5;
constexpr int kAlignment = 16;
constexpr int64_t kLargestSize = int64_t{1} << 32;
constexpr int64_t kStrideBytesLimit = int64_t{1} << 40;

constexpr int kSwizzleBytes = 128;

// The type matters only to reductions, which need the floating-point ones.
CUtensorMapDataType element_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DType::kInt16:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DType::kInt32:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::kInt64:
      return CU_TENSOR_MAP_DATA_TYPE_INT64;
    case DType::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::kBFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::kFloat32:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::kFloat64:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  }
  fail("torchkeel: TMA has no type for {}", name_of(dtype));
}

std::string describe(const TensorView& tensor, std::span<const uint32_t> box) {
  return fmt::format("{} sizes {}, strides {}, at {}, in boxes of {}", name_of(tensor.dtype),
                     sizes_of(tensor), strides_of(tensor), tensor.data, box);
}

}  // namespace

bool tma_can_address(const TensorView& tensor) {
  if (tensor.rank < 1 || tensor.rank > kMostDimensions) return false;
  if (!is_aligned_to(kAlignment, tensor.data)) return false;
  const int element_bytes = size_of(tensor.dtype);
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t size = tensor.sizes[dim];
    const int64_t stride = tensor.strides[dim];
    if (size < 1 || size > kLargestSize) return false;
    if (size == 1) continue;
    const bool fits = dim == tensor.rank - 1
                          ? stride == 1
                          : stride > 0 && stride < kStrideBytesLimit / element_bytes &&
                                stride * element_bytes % kAlignment == 0;
    if (!fits) return false;
  }
  return true;
}

device::TensorMap make_tensor_map(const TensorView& tensor, std::span<const uint32_t> box,
                                  uint32_t row_step) {
  const int element_bytes = size_of(tensor.dtype);
  const uint32_t row_bytes = box.empty() ? 0 : box.back() * element_bytes;
  if (!tma_can_address(tensor) || std::ssize(box) != tensor.rank ||
      (row_bytes != kSwizzleBytes && row_bytes != kSwizzleBytes / 2)) {
    fail("torchkeel: TMA cannot move {}", describe(tensor, box));
  }

  // The driver lists dimensions last first, and has no stride for the last.
  std::array<cuuint64_t, kMostDimensions> sizes{};
  std::array<cuuint64_t, kMostDimensions - 1> stride_bytes{};
  std::array<cuuint32_t, kMostDimensions> box_sizes{};
  const std::array<cuuint32_t, kMostDimensions> steps{1, row_step, 1, 1, 1};
  for (int position = 0; position < tensor.rank; ++position) {
    const int dim = tensor.rank - 1 - position;
    sizes[position] = tensor.sizes[dim];
    box_sizes[position] = box[dim] * steps[position];
    if (position == 0) continue;
    // The stride of a dimension of size 1 is never used, but the driver checks it.
    stride_bytes[position - 1] =
        tensor.sizes[dim] == 1 ? kSwizzleBytes : tensor.strides[dim] * element_bytes;
  }

  const ContextScope context(tensor.device.index);
  CUtensorMap map{};
  const CUresult result = driver().encode_tensor_map(
      &map, element_type(tensor.dtype), tensor.rank, tensor.data, sizes.data(), stride_bytes.data(),
      box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      row_bytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      row_bytes == kSwizzleBytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                 : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) check(result, "describe to TMA", describe(tensor, box));
  return std::bit_cast<device::TensorMap>(map);
}

}  // namespace keel::runtime
