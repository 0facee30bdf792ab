// Reads the captured tensors and the block mask, never outside them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/cpu/kernels.h"
#include "keel/attention.h"

namespace keel::attention::cpu {

// A negative index counts from the end, and one that is still outside is clamped.
inline int64_t clamp_index(int64_t index, int64_t size) {
  return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size - 1);
}

// Int64 operand 0, plus the offset of the int64 index in operand 1 along `dim`.
void add_offsets(const Call& call, const TensorView& capture, int dim);

// The elements at the sum of two int64 offsets. Those of 64 bits keep their type, and all others
// become float or int32.
void gather(const Call& call, const TensorView& capture);

// The block mask's states for one batch and head.
class BlockStates {
 public:
  BlockStates(const BlockMask& mask, int64_t batch, int64_t head) : view_(mask.states) {
    origin_ = offset(0, batch) + offset(1, head);
  }

  int at(int64_t query_block, int64_t key_block) const {
    const auto* states = static_cast<const uint8_t*>(view_.data);
    return states[origin_ + offset(2, query_block) + offset(3, key_block)];
  }

 private:
  // Clamping serves both a dimension that is broadcast and the padding of the last tile.
  int64_t offset(int dim, int64_t index) const {
    return std::min(index, view_.sizes[dim] - 1) * view_.strides[dim];
  }

  const TensorView& view_;
  int64_t origin_ = 0;
};

}  // namespace keel::attention::cpu
