// The CUDA driver API, opened on first use. Private to the runtime layer.
#pragma once

#include <cuda.h>

#include <string_view>

#include "base/shared_library.h"

namespace keel::runtime {

// Each function has the type that cuda.h gives it. Pass its result to `check`.
struct Driver {
  SharedLibrary library;

#define KEEL_DRIVER_FUNCTION(member, name) decltype(&(name)) member = KEEL_FIND(library, name)
  KEEL_DRIVER_FUNCTION(init, cuInit);
  KEEL_DRIVER_FUNCTION(error_name, cuGetErrorName);
  KEEL_DRIVER_FUNCTION(error_string, cuGetErrorString);
  KEEL_DRIVER_FUNCTION(device_count, cuDeviceGetCount);
  KEEL_DRIVER_FUNCTION(device_get, cuDeviceGet);
  KEEL_DRIVER_FUNCTION(device_name, cuDeviceGetName);
  KEEL_DRIVER_FUNCTION(device_attribute, cuDeviceGetAttribute);
  KEEL_DRIVER_FUNCTION(retain_primary_context, cuDevicePrimaryCtxRetain);
  KEEL_DRIVER_FUNCTION(current_context, cuCtxGetCurrent);
  KEEL_DRIVER_FUNCTION(push_context, cuCtxPushCurrent);
  KEEL_DRIVER_FUNCTION(pop_context, cuCtxPopCurrent);
  KEEL_DRIVER_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  KEEL_DRIVER_FUNCTION(load_module, cuModuleLoadData);
  KEEL_DRIVER_FUNCTION(module_function, cuModuleGetFunction);
  KEEL_DRIVER_FUNCTION(function_attribute, cuFuncGetAttribute);
  KEEL_DRIVER_FUNCTION(set_function_attribute, cuFuncSetAttribute);
  KEEL_DRIVER_FUNCTION(launch_kernel, cuLaunchKernelEx);
  KEEL_DRIVER_FUNCTION(memset_async, cuMemsetD8Async);
  KEEL_DRIVER_FUNCTION(copy_to_device, cuMemcpyHtoDAsync);
  KEEL_DRIVER_FUNCTION(copy_to_host, cuMemcpyDtoHAsync);
  KEEL_DRIVER_FUNCTION(allocate_pinned, cuMemHostAlloc);
  KEEL_DRIVER_FUNCTION(free_pinned, cuMemFreeHost);
  KEEL_DRIVER_FUNCTION(create_event, cuEventCreate);
  KEEL_DRIVER_FUNCTION(destroy_event, cuEventDestroy);
  KEEL_DRIVER_FUNCTION(record_event, cuEventRecord);
  KEEL_DRIVER_FUNCTION(query_event, cuEventQuery);
  KEEL_DRIVER_FUNCTION(await_event, cuEventSynchronize);
  KEEL_DRIVER_FUNCTION(capture_status, cuStreamIsCapturing);
  KEEL_DRIVER_FUNCTION(encode_tensor_map, cuTensorMapEncodeTiled);
#undef KEEL_DRIVER_FUNCTION
};

// Throws if there is no driver or it cannot start. Creates no context.
const Driver& driver();

// Throws "torchkeel: could not <action> <subject>: <the driver's reason>" unless `result` is
// success.
void check(CUresult result, std::string_view action, std::string_view subject = {});

int device_count();

// Throws if there is no such device.
CUdevice device_handle(int device);

// Makes a device's primary context current for a scope. A thread may have another device's, or,
// like autograd's on its first call, none at all.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const Driver& api_ = driver();
  bool pushed_ = false;
};

// Lets this thread make the calls that a graph capture in progress would otherwise reject.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  const Driver& api_ = driver();
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace keel::runtime
