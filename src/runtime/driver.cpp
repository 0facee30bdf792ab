#include "runtime/driver.h"

#include <string>

#include "base/cuda_driver.h"
#include "base/error.h"
#include "base/out_of_memory.h"
#include "runtime/green_context.h"
#include "runtime/per_device.h"

namespace keel::runtime {
namespace {

Driver start_driver() {
  const Driver api{SharedLibrary::open_or_fail(
      {kCudaDriverLibrary}, "GPU calls need the NVIDIA driver, which was not found")};
  if (const CUresult result = api.init(0); result != CUDA_SUCCESS) {
    fail("torchkeel: could not start the NVIDIA driver: {}", describe_cuda_result(api, result));
  }
  return api;
}

// Never released: modules, and the graphs that refer to them, live as long as the process.
CUcontext retain_primary_context(CUdevice device) {
  CUcontext context = nullptr;
  check(driver().retain_primary_context(&context, device), "get a GPU's context");
  return context;
}

CUcontext primary_context(int device) {
  static PerDevice<CUcontext> contexts(retain_primary_context);
  return contexts[device];
}

}  // namespace

const Driver& driver() {
  static const Driver api = start_driver();
  return api;
}

void check(CUresult result, std::string_view action, std::string_view subject) {
  if (result == CUDA_SUCCESS) return;
  const std::string what = fmt::format("could not {}{}{}: {}", action, subject.empty() ? "" : " ",
                                       subject, describe_cuda_result(driver(), result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail_for_memory("{}", what);
  fail("torchkeel: {}", what);
}

int device_count() {
  int count = 0;
  check(driver().device_count(&count), "count the GPUs");
  return count;
}

CUdevice device_handle(int device) {
  const int count = device_count();
  require(0 <= device && device < count, "torchkeel: a GPU's index must be in [0, {}), got {}",
          count, device);
  CUdevice handle = 0;
  check(driver().device_get(&handle, device), "find a GPU");
  return handle;
}

bool has_context(int device) {
  unsigned flags = 0;
  int active = 0;
  check(driver().primary_context_state(device_handle(device), &flags, &active),
        "query a GPU's context");
  return active != 0;
}

ContextScope::ContextScope(int device) {
  if (!is_current(device)) push(device);
}

ContextScope::ContextScope(const Stream& stream) {
  if (!is_current(stream.device) && !is_green_default_stream(stream)) push(stream.device);
}

bool ContextScope::is_current(int device) const {
  CUcontext current = nullptr;
  check(api_.current_context(&current), "get the current context");
  return current == primary_context(device);
}

void ContextScope::push(int device) {
  check(api_.push_context(primary_context(device)), "switch to a GPU's context");
  pushed_ = true;
}

// Undoing what succeeded can fail only once the driver is unusable, which the next call reports.
ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) api_.pop_context(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  check(api_.exchange_capture_mode(&other_mode_), "relax the capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { api_.exchange_capture_mode(&other_mode_); }

}  // namespace keel::runtime
