// The part of cuda.h that the queries use, so that they build with no toolkit.
// tests/topology/vendor_headers.cpp checks it against the real header.
#pragma once

#include <array>
#include <cstddef>

#include "base/shared_library.h"

namespace keel::topology::cuda {

using Result = int;
using Ordinal = int;
using Address = unsigned long long;
using Allocation = unsigned long long;
using Context = struct CudaContext*;
using Stream = struct CudaStream*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kStubLibrary = 34;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kPeerAccessAlreadyEnabled = 704;
inline constexpr Result kNotPermitted = 800;

inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr int kPinnedAllocation = 1;
inline constexpr int kFabricHandleType = 8;
inline constexpr int kDeviceLocation = 1;
inline constexpr int kMinimumGranularity = 0;

struct Uuid {
  std::array<unsigned char, 16> bytes;
};

struct FabricHandle {
  std::array<unsigned char, 64> bytes;
};

struct AllocationProperties {
  int type = 0;
  int handle_types = 0;
  int location_type = 0;
  int location = 0;
  void* windows_attributes = nullptr;
  std::array<unsigned char, 8> flags{};
};

// X(member, symbol, type)
#define KEEL_CUDA_FUNCTIONS(X)                                                       \
  X(init, cuInit, Result(unsigned));                                                 \
  X(error_name, cuGetErrorName, Result(Result, const char**));                       \
  X(error_string, cuGetErrorString, Result(Result, const char**));                   \
  X(device_count, cuDeviceGetCount, Result(int*));                                   \
  X(device_get, cuDeviceGet, Result(Ordinal*, int));                                 \
  X(device_name, cuDeviceGetName, Result(char*, int, Ordinal));                      \
  X(device_uuid, cuDeviceGetUuid_v2, Result(Uuid*, Ordinal));                        \
  X(device_pci_address, cuDeviceGetPCIBusId, Result(char*, int, Ordinal));           \
  X(can_access_peer, cuDeviceCanAccessPeer, Result(int*, Ordinal, Ordinal));         \
  X(retain_context, cuDevicePrimaryCtxRetain, Result(Context*, Ordinal));            \
  X(release_context, cuDevicePrimaryCtxRelease_v2, Result(Ordinal));                 \
  X(push_context, cuCtxPushCurrent_v2, Result(Context));                             \
  X(pop_context, cuCtxPopCurrent_v2, Result(Context*));                              \
  X(enable_peer_access, cuCtxEnablePeerAccess, Result(Context, unsigned));           \
  X(disable_peer_access, cuCtxDisablePeerAccess, Result(Context));                   \
  X(create_stream, cuStreamCreate, Result(Stream*, unsigned));                       \
  X(destroy_stream, cuStreamDestroy_v2, Result(Stream));                             \
  X(await_stream, cuStreamSynchronize, Result(Stream));                              \
  X(allocate, cuMemAlloc_v2, Result(Address*, size_t));                              \
  X(free, cuMemFree_v2, Result(Address));                                            \
  X(allocate_pinned, cuMemHostAlloc, Result(void**, size_t, unsigned));              \
  X(free_pinned, cuMemFreeHost, Result(void*));                                      \
  X(copy, cuMemcpyAsync, Result(Address, Address, size_t, Stream));                  \
  X(granularity, cuMemGetAllocationGranularity,                                      \
    Result(size_t*, const AllocationProperties*, int));                              \
  X(create, cuMemCreate,                                                             \
    Result(Allocation*, size_t, const AllocationProperties*, unsigned long long));   \
  X(export_handle, cuMemExportToShareableHandle,                                     \
    Result(void*, Allocation, int, unsigned long long));                             \
  X(import_handle, cuMemImportFromShareableHandle, Result(Allocation*, void*, int)); \
  X(release, cuMemRelease, Result(Allocation))

struct Api {
  SharedLibrary library;
  KEEL_CUDA_FUNCTIONS(KEEL_BIND_AS);
};

}  // namespace keel::topology::cuda
