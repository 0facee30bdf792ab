// From torch's stable types to the core's.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::torch_binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

DType dtype_of(torch::headeronly::ScalarType type);

// Throws std::invalid_argument for a dtype, device, layout or rank that the core has no name for.
TensorView view(const Tensor& tensor);
std::optional<TensorView> view(const MaybeTensor& tensor);
std::vector<TensorView> views(const std::vector<Tensor>& tensors);

// From [batch, tokens, heads, dimension]. A view taken in Python would cost microseconds.
TensorView heads_first(TensorView tensor);

TensorView contiguous_layout(DType dtype, Device device, std::span<const int64_t> sizes);

// A new tensor with all of `layout` but its data. `purpose` is for the out-of-memory error.
Tensor allocate(const TensorView& layout, const char* purpose);

// A contiguous uint8 tensor of at most kMaxRank dimensions.
Tensor allocate_bytes(std::span<const int64_t> sizes, Device device, const char* purpose);

// Lends torch's resources on a device to one call: the current stream, scratch memory from
// the caching allocator, which goes back when the scope ends, and the intra-op threads.
class CallScope {
 public:
  explicit CallScope(const Tensor& tensor);
  explicit CallScope(Device device);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  const Context& context() const { return context_; }

  // A contiguous tensor that lasts as long as the scope.
  TensorView scratch(DType dtype, std::span<const int64_t> sizes);

 private:
  void* take(size_t bytes);

  Device device_;
  Context context_;
  std::vector<Tensor> scratch_;
  std::span<std::byte> spare_;  // What is left of the block that small requests share.
};

}  // namespace keel::torch_binding
