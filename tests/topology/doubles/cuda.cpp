// A double of libcuda.so.1, written against the real header.
#include <cuda.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstring>

#include "machine.h"

namespace {

using fake::machine;

constexpr size_t kGranularity = 2 << 20;
constexpr CUmemGenericAllocationHandle kAllocation = 77;

thread_local std::vector<int> context_stack;

// Handles differ from indices, as nothing promises that they are the same.
constexpr CUdevice kFirstHandle = 100;

CUcontext context_of(int index) { return std::bit_cast<CUcontext>(intptr_t{index} + 1); }
int index_in(CUcontext context) { return std::bit_cast<intptr_t>(context) - 1; }

// CUDA is of no use before cuInit, or in a child forked after it.
template <class Work>
CUresult started(Work work) {
  const std::scoped_lock lock(machine().mutex);
  if (machine().started_in_process != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  if constexpr (std::is_void_v<decltype(work())>) {
    work();
    return CUDA_SUCCESS;
  } else {
    return work();
  }
}

template <class Work>
CUresult in_context(Work work) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return started(work);
}

const fake::Part& part_of(CUdevice device) { return machine().visible.at(device - kFirstHandle); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
CUresult cuInit(unsigned) {
  const std::scoped_lock lock(machine().mutex);
  if (machine().has("stub")) return CUDA_ERROR_STUB_LIBRARY;
  if (machine().has("no_fabric_manager")) return CUDA_ERROR_SYSTEM_NOT_READY;
  if (machine().visible.empty()) return CUDA_ERROR_NO_DEVICE;
  if (machine().started_in_process == 0) machine().started_in_process = getpid();
  return machine().started_in_process == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY      ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_NOT_PERMITTED    ? "CUDA_ERROR_NOT_PERMITTED"
          : error == CUDA_ERROR_SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY"
                                                 : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char** meaning) {
  *meaning = "it failed";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return started([&] { *count = machine().visible.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return started([&] { *device = kFirstHandle + index; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return started([&] { std::snprintf(name, size, "%s", part_of(device).name().c_str()); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return started([&] { *uuid = std::bit_cast<CUuuid>(part_of(device).uuid()); });
}

CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
  return started([&] {
    std::snprintf(address, size, "%s", part_of(device).board().address.c_str());
    for (; *address != '\0'; ++address) *address = std::toupper(*address);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return started([&] {
    ++machine().peer_queries;
    *can = machine().can_access(device - kFirstHandle, peer - kFirstHandle);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return started([&] {
    if (machine().contexts[device - kFirstHandle]++ == 0) ++machine().contexts_made;
    *context = context_of(device - kFirstHandle);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return started([index = device - kFirstHandle] {
    if (--machine().contexts.at(index) != 0) return;
    machine().contexts.erase(index);
    std::erase_if(machine().enabled,
                  [&](auto pair) { return pair.first == index || pair.second == index; });
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return started([&] {
    if (!machine().contexts.contains(index_in(context))) return CUDA_ERROR_INVALID_CONTEXT;
    context_stack.push_back(index_in(context));
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return in_context([&] {
    *context = context_of(context_stack.back());
    context_stack.pop_back();
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
  return in_context([&] {
    if (!machine().can_access(context_stack.back(), index_in(peer))) {
      return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    const bool is_new = machine().enabled.emplace(context_stack.back(), index_in(peer)).second;
    return is_new ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  });
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  return in_context([&] { machine().enabled.erase({context_stack.back(), index_in(peer)}); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&] { *stream = std::bit_cast<CUstream>(intptr_t{++machine().streams}); });
}

CUresult cuStreamDestroy(CUstream) {
  return in_context([] { --machine().streams; });
}

CUresult cuStreamSynchronize(CUstream) { return in_context(fake::finish_copies); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context([&] {
    *address = std::bit_cast<CUdeviceptr>(machine().allocate(context_stack.back(), bytes));
    return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeHost(std::bit_cast<void*>(address)); }

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return in_context([&] {
    *memory = machine().allocate(fake::kHost, bytes);
    return *memory != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemFreeHost(void* memory) {
  return in_context([&] { machine().free(memory); });
}

CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream) {
  return in_context([&] {
    machine().copy(std::bit_cast<void*>(destination), std::bit_cast<void*>(source), bytes);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return started([&] { *bytes = kGranularity; });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* allocation, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  return started([&] {
    if (bytes == 0 || bytes % kGranularity != 0 ||
        properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_FABRIC) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (part_of(properties->location.id).board().clique == 0) return CUDA_ERROR_NOT_SUPPORTED;
    if (!machine().has("imex_channel")) return CUDA_ERROR_NOT_PERMITTED;
    if (machine().has("full_memory")) return CUDA_ERROR_OUT_OF_MEMORY;
    ++machine().fabric_handles;
    *allocation = kAllocation;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* handle, CUmemGenericAllocationHandle allocation,
                                      CUmemAllocationHandleType, unsigned long long) {
  if (machine().has("failing_export")) return CUDA_ERROR_UNKNOWN;
  return started([&] { std::memset(handle, allocation, sizeof(CUmemFabricHandle)); });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* allocation, void* handle,
                                        CUmemAllocationHandleType) {
  *allocation = static_cast<CUmemFabricHandle*>(handle)->data[CU_IPC_HANDLE_SIZE - 1];
  if (machine().has("failing_import") || *allocation != kAllocation) return CUDA_ERROR_UNKNOWN;
  return started([] { ++machine().fabric_handles; });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) {
  return started([] { --machine().fabric_handles; });
}
// NOLINTEND(readability-identifier-naming)
