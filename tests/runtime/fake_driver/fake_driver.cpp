#include "fake_driver.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <span>
#include <string_view>
#include <utility>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): cuda.h chose the names.
struct CUctx_st {
  int device;
};

struct CUmod_st {
  int device;
  std::string kernel;  // A fake cubin is the name of its one kernel, or a source with any number.
  bool is_spoilt = false;  // By a function that did not fit.
  int functions = 0;

  bool is_source() const { return kernel.starts_with('#'); }
  int static_bytes() const { return is_source() ? 0 : keel::fake_driver::kStaticSharedBytes; }
};

struct CUfunc_st {
  const CUmod_st* owner;
  unsigned shared_limit = 48 * 1024;
};
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

namespace {

bool started = false;
std::array<CUctx_st, 2> contexts{{{0}, {1}}};
CUctx_st green{0};
std::list<CUmod_st> modules;
std::list<CUfunc_st> functions;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool capture_forbids_loading() {
  return keel::fake_driver::state().capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

// The null stream is the current context's.
bool is_green(CUstream stream) {
  if (stream != nullptr) return stream == keel::fake_driver::green_stream();
  return !context_stack.empty() && context_stack.back() == &green;
}

bool is_cooperative(const CUlaunchConfig& config) {
  return std::ranges::any_of(std::span(config.attrs, config.numAttrs), [](const auto& attribute) {
    return attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
  });
}

bool is_out_of_memory() {
  std::optional<int>& left = keel::fake_driver::state().loads_left;
  return left && (*left)-- <= 0;
}

}  // namespace

namespace keel::fake_driver {

State& state() {
  static State instance;
  return instance;
}

CUcontext green_context() { return &green; }
CUstream green_stream() { return reinterpret_cast<CUstream>(&green); }

int current_device() { return context_stack.empty() ? -1 : context_stack.back()->device; }

}  // namespace keel::fake_driver

using keel::fake_driver::current_device;
using keel::fake_driver::kGreenMultiprocessors;
using keel::fake_driver::kSharedBytes;
using keel::fake_driver::state;

CUresult cuInit(unsigned /*flags*/) {
  started = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = "CUDA_ERROR_INVALID_VALUE";
  return error == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** meaning) {
  *meaning = "invalid argument";
  return error == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  *count = contexts.size();
  return started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Fake GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ++state().attribute_queries;
  const std::array<std::pair<CUdevice_attribute, int>, 5> known{{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132 + device},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kSharedBytes},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
  }};
  for (const auto& [which, answer] : known) {
    if (which != attribute) continue;
    *value = answer;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts.at(device);
  state().has_context.at(device) = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = state().has_context.at(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (state().capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (const auto work = std::exchange(state().queued_work, nullptr)) work();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device();
  return *device < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12040
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* context) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = is_green(stream) ? reinterpret_cast<CUgreenCtx>(&green) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxGetDevResource(CUgreenCtx /*context*/, CUdevResource* resource,
                                  CUdevResourceType type) {
  *resource = {};
  resource->type = type;
  resource->sm.smCount = kGreenMultiprocessors;
  return type == CU_DEV_RESOURCE_TYPE_SM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_RESOURCE_TYPE;
}
#endif

CUresult cuCtxPushCurrent(CUcontext context) {
  ++state().context_pushes;
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_forbids_loading()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (is_out_of_memory()) return CUDA_ERROR_OUT_OF_MEMORY;
  ++state().unused_modules;
  *loaded = &modules.emplace_back(CUmod_st{current_device(), static_cast<const char*>(image)});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule loaded) {
  if (loaded->functions == 0) --state().unused_modules;
  loaded->device = -1;  // So its functions no longer launch.
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule owner, const char* name) {
  if (current_device() != owner->device) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_forbids_loading()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (owner->kernel != name && !owner->is_source()) return CUDA_ERROR_NOT_FOUND;
  if (owner->is_spoilt) return CUDA_ERROR_UNKNOWN;
  owner->is_spoilt = is_out_of_memory();
  if (owner->is_spoilt) return CUDA_ERROR_OUT_OF_MEMORY;
  if (owner->functions++ == 0) --state().unused_modules;
  *function = &functions.emplace_back(CUfunc_st{owner});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = function->owner->static_bytes();
  return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
      value + function->owner->static_bytes() > kSharedBytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  if (current_device() != function->owner->device) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->sharedMemBytes > function->shared_limit || config->gridDimY != 1 ||
      config->gridDimZ != 1 || config->blockDimY != 1 || config->blockDimZ != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  state().launched_on_green = is_green(config->hStream);
  const unsigned multiprocessors =
      state().launched_on_green ? kGreenMultiprocessors : 132 + current_device();
  if (is_cooperative(*config) && config->gridDimX > multiprocessors) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;  // Each such block fills a multiprocessor.
  }
  ++state().launches;
  state().launch = {function->owner->kernel, config->gridDimX,
                    config->blockDimX,       config->sharedMemBytes,
                    config->hStream,         *static_cast<const int64_t*>(parameters[0])};
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, size_t bytes, CUstream stream) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  std::memset(reinterpret_cast<void*>(data), value, bytes);  // NOLINT(performance-no-int-to-ptr)
  state().memset_stream = stream;
  return CUDA_SUCCESS;
}

// NOLINTBEGIN(performance-no-int-to-ptr): the fake GPU's memory is the host's.
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  std::memcpy(reinterpret_cast<void*>(target), source, bytes);
  state().copy_stream = stream;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(target), reinterpret_cast<void*>(source),
                           bytes, stream);
}
// NOLINTEND(performance-no-int-to-ptr)

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_forbids_loading()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *data = std::malloc(bytes);
  ++((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0 ? state().mapped_blocks : state().pinned_blocks);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* data) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  std::free(data);
  --state().pinned_blocks;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* /*event*/, unsigned /*flags*/) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  ++state().events;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent /*event*/) {
  --state().events;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent /*event*/, CUstream /*stream*/) {
  return current_device() < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent /*event*/) {
  if (capture_forbids_loading()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return state().busy ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  state().busy = false;
  return cuEventQuery(event);
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  *status = state().capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return current_device() < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* stride_bytes,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0) return CUDA_ERROR_INVALID_VALUE;
  for (cuuint32_t dim = 0; dim < rank; ++dim) {
    if (box[dim] > 256 || steps[dim] != 1 || (dim > 0 && stride_bytes[dim - 1] % 16 != 0)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  state().map = {.type = type,
                 .data = data,
                 .sizes = {sizes, sizes + rank},
                 .stride_bytes = {stride_bytes, stride_bytes + rank - 1},
                 .box = {box, box + rank},
                 .swizzle = swizzle};
  std::memset(map, 'm', sizeof(*map));
  return CUDA_SUCCESS;
}
