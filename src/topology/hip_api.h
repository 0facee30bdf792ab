// The part of hip_runtime_api.h that the queries use, so that they build with no ROCm.
// tests/topology/vendor_headers.cpp checks it against the real header.
#pragma once

#include <array>
#include <cstddef>

#include "base/shared_library.h"

namespace keel::topology::hip {

using Result = int;
using Stream = struct HipStream*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kPeerAccessAlreadyEnabled = 704;

inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr int kInferDirection = 4;

struct Uuid {
  std::array<char, 16> digits;
};

// X(member, symbol, type)
#define KEEL_HIP_FUNCTIONS(X)                                              \
  X(error_name, hipGetErrorName, const char*(Result));                     \
  X(take_last_error, hipGetLastError, Result());                           \
  X(device_count, hipGetDeviceCount, Result(int*));                        \
  X(device_name, hipDeviceGetName, Result(char*, int, int));               \
  X(device_uuid, hipDeviceGetUuid, Result(Uuid*, int));                    \
  X(device_pci_address, hipDeviceGetPCIBusId, Result(char*, int, int));    \
  X(can_access_peer, hipDeviceCanAccessPeer, Result(int*, int, int));      \
  X(current_device, hipGetDevice, Result(int*));                           \
  X(set_device, hipSetDevice, Result(int));                                \
  X(enable_peer_access, hipDeviceEnablePeerAccess, Result(int, unsigned)); \
  X(disable_peer_access, hipDeviceDisablePeerAccess, Result(int));         \
  X(create_stream, hipStreamCreateWithFlags, Result(Stream*, unsigned));   \
  X(destroy_stream, hipStreamDestroy, Result(Stream));                     \
  X(await_stream, hipStreamSynchronize, Result(Stream));                   \
  X(allocate, hipMalloc, Result(void**, size_t));                          \
  X(free, hipFree, Result(void*));                                         \
  X(allocate_pinned, hipHostMalloc, Result(void**, size_t, unsigned));     \
  X(free_pinned, hipHostFree, Result(void*));                              \
  X(copy, hipMemcpyAsync, Result(void*, const void*, size_t, int, Stream))

struct Api {
  SharedLibrary library;
  KEEL_HIP_FUNCTIONS(KEEL_BIND_AS);
};

}  // namespace keel::topology::hip
