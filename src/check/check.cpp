#include "keel/check.h"

#if KEEL_WITH_CUDA
#include "runtime/driver.h"
#include "runtime/fault_log.h"
#include "runtime/transfer.h"
#endif

namespace keel {

void check([[maybe_unused]] Device device, [[maybe_unused]] const Context& context) {
#if KEEL_WITH_CUDA
  if (device.kind == Device::Kind::kCpu || !runtime::has_context(device.index)) return;
  runtime::require_no_capture("check", {device.index, context.stream});
  const runtime::ContextScope scope(device.index);
  runtime::check(runtime::driver().await_context(), "wait for the GPU");
  runtime::throw_recorded_fault(device.index);
#endif
}

}  // namespace keel
