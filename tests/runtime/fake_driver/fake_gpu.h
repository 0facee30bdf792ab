// Tensors and scratch memory on a GPU of the fake driver.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "base/calls.h"
#include "base/dtype.h"
#include "base/out_of_memory.h"
#include "keel/context.h"
#include "keel/tensor.h"

namespace keel::fake_driver {

// The memory of one call on a fake GPU.
class Gpu {
 public:
  explicit Gpu(int index, int scratch_blocks = -1) : device{Device::Kind::kCuda, index} {
    context.allocate = [this, scratch_blocks](size_t bytes) mutable {
      if (scratch_blocks-- == 0) fail_for_memory("{} bytes", bytes);
      return allocate(bytes);
    };
  }

  void* allocate(size_t bytes) {
    const int64_t rounded = round_up(static_cast<int64_t>(bytes) + 1, 256);
    void* block = blocks_.emplace_back(std::aligned_alloc(256, rounded), std::free).get();
    return std::memset(block, 0, rounded);
  }

  // A misaligned tensor makes a back end copy it to scratch memory.
  TensorView tensor(DType dtype, const std::vector<int64_t>& sizes, bool misaligned = false) {
    TensorView view = contiguous_view(nullptr, dtype, sizes);
    view.device = device;
    auto* data = static_cast<char*>(allocate((view.numel() + 1) * size_of(dtype)));
    view.data = data + (misaligned ? size_of(dtype) : 0);
    return view;
  }

  Device device;
  Context context;

 private:
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
};

}  // namespace keel::fake_driver
