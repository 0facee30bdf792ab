#include <array>
#include <cstdint>

#include "attention/dense_mask_arguments.h"
#include "attention/validate.h"
#include "base/argument.h"
#include "base/arithmetic.h"
#include "base/backend.h"
#include "base/dtype.h"
#include "base/parallel.h"
#include "keel/attention_dense_mask.h"

#if KEEL_WITH_CUDA
#include "attention/cuda/dense_mask.h"
#endif

namespace keel::attention {
namespace {

constexpr std::string_view kOperator = "scaled_dot_product_attention";

unsigned bits_of_dropped(DType dtype) {
  if (dtype == DType::kBool) return 0;
  return dtype == DType::kFloat32 ? 0xff800000U : dtype == DType::kBFloat16 ? 0xff80U : 0xfc00U;
}

template <class Bits>
void read_on_cpu(const DenseMaskArguments& mask, const Context& context) {
  parallel_for(context, mask.blocks(), [&](int64_t index, int /*worker*/) {
    const auto block = mask.block_at(index);
    Findings findings;
    for (int query = 0; query < block.queries && !mask.is_settled(findings); ++query) {
      for (int key = 0; key < block.keys; ++key) mask.look<Bits>(block, query, key, findings);
    }
    mask.states[index] = mask.state_of(block, findings);
  });
}

}  // namespace

void read_dense_mask(const TensorView& mask, const BlockMask& blocks, const Context& context) {
  constexpr std::array kDtypes{DType::kBool, DType::kFloat32, DType::kBFloat16, DType::kFloat16};
  Argument(kOperator, "attn_mask", mask)
      .has_dimensions(4, "[batch, heads, queries, keys]")
      .has_dtype_in(kDtypes);
  const auto& sizes = mask.sizes;
  const auto& strides = mask.strides;
  const Shape shape{.batch = sizes[0], .heads = sizes[1], .queries = sizes[2], .keys = sizes[3]};
  const int64_t rows = blocks.states.sizes[2];
  const int64_t columns = blocks.states.sizes[3];
  validate_block_mask(kOperator, blocks, shape, mask.device)
      .has_shape({shape.batch, shape.heads, rows, columns})
      .is_contiguous();
  if (blocks.states.numel() == 0) return;

  const DenseMaskArguments arguments{.mask = mask.data,
                                     .sizes = {sizes[0], sizes[1], sizes[2], sizes[3]},
                                     .strides = {strides[0], strides[1], strides[2], strides[3]},
                                     .dropped = bits_of_dropped(mask.dtype),
                                     .is_bias = mask.dtype != DType::kBool,
                                     .query_block = static_cast<int>(blocks.query_block),
                                     .key_block = static_cast<int>(blocks.key_block),
                                     .rows = rows,
                                     .columns = columns,
                                     .states = static_cast<unsigned char*>(blocks.states.data)};
  const int bytes = size_of(mask.dtype);
  if (mask.device.kind == Device::Kind::kCpu) {
    const auto read = bytes == 1   ? read_on_cpu<uint8_t>
                      : bytes == 2 ? read_on_cpu<uint16_t>
                                   : read_on_cpu<uint32_t>;
    return read(arguments, context);
  }
#if KEEL_WITH_CUDA
  cuda::read_dense_mask(arguments, bytes, mask.device.index, context);
#else
  reject_without_cuda(kOperator, mask.device);
#endif
}

}  // namespace keel::attention
