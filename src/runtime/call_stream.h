// The stream of one call on a GPU, with the scratch memory that the caller lends on it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"
#include "keel/context.h"
#include "runtime/device_info.h"
#include "runtime/fault_log.h"
#include "runtime/launch.h"

namespace keel::runtime {

inline constexpr int kScratchAlignment = 256;  // What Context::allocate promises.

class CallStream : public Stream {
 public:
  // Throws a fault that an earlier call's kernels have recorded, so make it before queueing any
  // work. `context` must outlive this.
  CallStream(int index, const Context& context)
      : Stream{index, context.stream}, context_(&context) {
    throw_recorded_fault(index);
  }

  // Only the first use asks the driver about the stream.
  const DeviceInfo& info() const {
    if (info_ == nullptr) info_ = &device_info(*this);
    return *info_;
  }

  // It lasts until the call's work is done. Null for no bytes.
  template <class T = void>
  T* allocate(int64_t bytes) const {
    if (bytes == 0) return nullptr;
    require(context_->allocate != nullptr, "torchkeel: a call on a GPU needs Context::allocate");
    return static_cast<T*>(context_->allocate(static_cast<size_t>(bytes)));
  }

 private:
  const Context* context_;
  mutable const DeviceInfo* info_ = nullptr;
};

}  // namespace keel::runtime
