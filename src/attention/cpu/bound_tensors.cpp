#include "attention/cpu/bound_tensors.h"

#include "base/cpu/half.h"
#include "base/error.h"

namespace keel::attention::cpu {
namespace {

// Each query of a bias reads another page, where the processor would not prefetch by itself.
constexpr int kPrefetchColumns = 4;
constexpr int kCacheLine = 64;

// The keys are the inner loop because they are usually the capture's contiguous dimension.
template <typename Result, typename Element, typename Via = Result>
void gather_as(const Call call, const void* data) {
  const auto element = [&](int row, int column) {
    return static_cast<const Element*>(data) + (*call.operands[0].at<int64_t>(row, column) +
                                                *call.operands[1].at<int64_t>(row, column));
  };
  for (int column = 0; column < call.columns; ++column) {
    if (call.rows > 1 && column + kPrefetchColumns < call.columns) {
      for (int row = 0; row < call.rows; row += kCacheLine / sizeof(Element)) {
        __builtin_prefetch(element(row, column + kPrefetchColumns));
      }
    }
    Result* result = static_cast<Result*>(call.result) + column;
    for (int row = 0; row < call.rows; ++row) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
      result[ptrdiff_t{row} * kTile] = static_cast<Via>(*element(row, column));
    }
  }
}

}  // namespace

void add_offsets(const Call& call, const TensorView& capture, int dim) {
  const auto [results, operands, rows, columns] = call;
  const int64_t size = capture.sizes[dim];
  const int64_t stride = capture.strides[dim];
  for (int row = 0; row < rows; ++row) {
    int64_t* result = static_cast<int64_t*>(results) + ptrdiff_t{row} * kTile;
    for (int column = 0; column < columns; ++column) {
      const int64_t inside = clamp_index(*operands[1].at<int64_t>(row, column), size);
      result[column] = *operands[0].at<int64_t>(row, column) + inside * stride;
    }
  }
}

void gather(const Call& call, const TensorView& capture) {
  switch (capture.dtype) {
    case DType::kBool:
      return gather_as<int32_t, uint8_t, bool>(call, capture.data);
    case DType::kUInt8:
      return gather_as<int32_t, uint8_t>(call, capture.data);
    case DType::kInt8:
      return gather_as<int32_t, int8_t>(call, capture.data);
    case DType::kInt16:
      return gather_as<int32_t, int16_t>(call, capture.data);
    case DType::kInt32:
      return gather_as<int32_t, int32_t>(call, capture.data);
    case DType::kInt64:
      return gather_as<int64_t, int64_t>(call, capture.data);
    case DType::kFloat16:
      return gather_as<float, Float16>(call, capture.data);
    case DType::kBFloat16:
      return gather_as<float, BFloat16>(call, capture.data);
    case DType::kFloat32:
      return gather_as<float, float>(call, capture.data);
    case DType::kFloat64:
      return gather_as<double, double>(call, capture.data);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      fail("flex_attention: an FP8 captured tensor passed validation");
  }
}

}  // namespace keel::attention::cpu
