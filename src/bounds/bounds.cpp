#include "bounds/bounds.h"

#include <span>

#include "base/argument.h"
#include "base/backend.h"
#include "base/fault.h"

#if KEEL_WITH_CUDA
#include "bounds/cuda/backend.h"
#endif

namespace keel::bounds {

void check(const TensorView& values, int64_t least, int64_t greatest, device::Fault fault,
           [[maybe_unused]] const Context& context) {
  Argument("check", "the values", values).has_dtype(DType::kInt64).is_contiguous();
  if (values.numel() == 0) return;
  const std::span all(static_cast<const long long*>(values.data), values.numel());
  if (values.device.kind != Device::Kind::kCpu) {
#if KEEL_WITH_CUDA
    return cuda::check({all.data(), values.numel(), least, greatest, fault}, values.device,
                       context);
#else
    reject_without_cuda("check", values.device);
#endif
  }
  for (const long long value : all) {
    fault.value = value;
    if (value < least || value > greatest) throw_fault(fault);
  }
}

}  // namespace keel::bounds
