// A double of libamdhip64.so, written against the real header.
#include <hip/hip_runtime_api.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstring>

#include "machine.h"

namespace {

using fake::machine;

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;

// Any call starts HIP, and a failure stays as the last error until it is taken.
template <class Work>
hipError_t call(Work work) {
  const std::scoped_lock lock(machine().mutex);
  machine().started_in_process = getpid();
  hipError_t result = hipSuccess;
  if constexpr (std::is_void_v<decltype(work())>) {
    work();
  } else {
    result = work();
  }
  if (result != hipSuccess) last_error = result;
  return result;
}

hipError_t allocate_on(int device, void** memory, size_t bytes) {
  return call([&] {
    *memory = machine().allocate(device, bytes);
    return *memory != nullptr ? hipSuccess : hipErrorOutOfMemory;
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorUnknown";
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  return call([&] {
    *count = machine().visible.size();
    return *count == 0 ? hipErrorNoDevice : hipSuccess;
  });
}

hipError_t hipDeviceGetName(char* name, int size, hipDevice_t device) {
  return call(
      [&] { std::snprintf(name, size, "%s", machine().visible.at(device).name().c_str()); });
}

hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) {
  return call([&] {
    unsigned long long id = 0;
    std::memcpy(&id, machine().visible.at(device).uuid().data(), sizeof id);
    std::array<char, sizeof(hipUUID) + 1> digits{'X', 'X'};
    if (!machine().has("no_uuids")) std::snprintf(digits.data(), digits.size(), "%016llx", id);
    std::memcpy(uuid->bytes, digits.data(), sizeof(hipUUID));
  });
}

hipError_t hipDeviceGetPCIBusId(char* address, int size, int device) {
  return call([&] {
    std::snprintf(address, size, "%s", machine().visible.at(device).board().address.c_str());
  });
}

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return call([&] { *can = machine().can_access(device, peer); });
}

hipError_t hipGetDevice(int* device) {
  return call([&] { *device = current_device; });
}

hipError_t hipSetDevice(int device) {
  return call([&] { current_device = device; });
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned) {
  return call([&] {
    if (!machine().can_access(current_device, peer)) return hipErrorInvalidDevice;
    const bool is_new = machine().enabled.emplace(current_device, peer).second;
    return is_new ? hipSuccess : hipErrorPeerAccessAlreadyEnabled;
  });
}

hipError_t hipDeviceDisablePeerAccess(int peer) {
  return call([&] { machine().enabled.erase({current_device, peer}); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return call([&] { *stream = std::bit_cast<hipStream_t>(intptr_t{++machine().streams}); });
}

hipError_t hipStreamDestroy(hipStream_t) {
  return call([] { --machine().streams; });
}

hipError_t hipStreamSynchronize(hipStream_t) { return call(fake::finish_copies); }

hipError_t hipMalloc(void** memory, size_t bytes) {
  return allocate_on(current_device, memory, bytes);
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) {
  return allocate_on(fake::kHost, memory, bytes);
}

hipError_t hipFree(void* memory) {
  return call([&] { machine().free(memory); });
}

hipError_t hipHostFree(void* memory) { return hipFree(memory); }

hipError_t hipMemcpyAsync(void* destination, const void* source, size_t bytes, hipMemcpyKind kind,
                          hipStream_t) {
  if (kind != hipMemcpyDefault) return hipErrorInvalidValue;
  return call([&] { machine().copy(destination, source, bytes); });
}
// NOLINTEND(readability-identifier-naming)
