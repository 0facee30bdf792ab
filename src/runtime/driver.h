// The CUDA driver API, opened on first use. Private to the runtime layer.
#pragma once

#include <cuda.h>

#include <string_view>

#include "base/shared_library.h"
#include "runtime/launch.h"

namespace keel::runtime {

// Each function has the type that cuda.h gives it. Pass its result to `check`.
struct Driver {
  SharedLibrary library;

  KEEL_BIND(init, cuInit);
  KEEL_BIND(error_name, cuGetErrorName);
  KEEL_BIND(error_string, cuGetErrorString);
  KEEL_BIND(device_count, cuDeviceGetCount);
  KEEL_BIND(device_get, cuDeviceGet);
  KEEL_BIND(device_name, cuDeviceGetName);
  KEEL_BIND(device_attribute, cuDeviceGetAttribute);
  KEEL_BIND(retain_primary_context, cuDevicePrimaryCtxRetain);
  KEEL_BIND(primary_context_state, cuDevicePrimaryCtxGetState);
  KEEL_BIND(current_context, cuCtxGetCurrent);
  KEEL_BIND(context_device, cuCtxGetDevice);
  KEEL_BIND(push_context, cuCtxPushCurrent);
  KEEL_BIND(pop_context, cuCtxPopCurrent);
  KEEL_BIND(await_context, cuCtxSynchronize);
  KEEL_BIND(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  KEEL_BIND(load_module, cuModuleLoadData);
  KEEL_BIND(unload_module, cuModuleUnload);
  KEEL_BIND(module_function, cuModuleGetFunction);
  KEEL_BIND(function_attribute, cuFuncGetAttribute);
  KEEL_BIND(set_function_attribute, cuFuncSetAttribute);
  KEEL_BIND(launch_kernel, cuLaunchKernelEx);
  KEEL_BIND(memset_async, cuMemsetD8Async);
  KEEL_BIND(copy_to_device, cuMemcpyHtoDAsync);
  KEEL_BIND(copy_to_host, cuMemcpyDtoHAsync);
  KEEL_BIND(allocate_pinned, cuMemHostAlloc);
  KEEL_BIND(free_pinned, cuMemFreeHost);
  KEEL_BIND(create_event, cuEventCreate);
  KEEL_BIND(destroy_event, cuEventDestroy);
  KEEL_BIND(record_event, cuEventRecord);
  KEEL_BIND(query_event, cuEventQuery);
  KEEL_BIND(await_event, cuEventSynchronize);
  KEEL_BIND(capture_status, cuStreamIsCapturing);
  KEEL_BIND(encode_tensor_map, cuTensorMapEncodeTiled);
};

// Throws if there is no driver or it cannot start. Creates no context.
const Driver& driver();

// Throws "torchkeel: could not <action> <subject>: <the driver's reason>" unless `result` is
// success.
void check(CUresult result, std::string_view action, std::string_view subject = {});

int device_count();

// Throws if there is no such device.
CUdevice device_handle(int device);

// Whether anyone in this process has made the device's primary context. Asking does not make it.
bool has_context(int device);

// Makes a device's primary context current for a scope. A thread may have another device's, or,
// like autograd's on its first call, none at all.
class ContextScope {
 public:
  explicit ContextScope(int device);
  // For queueing work. It leaves a green context current if the stream is that context's default
  // one.
  explicit ContextScope(const Stream& stream);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool is_current(int device) const;
  void push(int device);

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
