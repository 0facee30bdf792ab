// The part of nvml.h that the queries use, so that they build with no toolkit.
// tests/topology/vendor_headers.cpp checks it against the real header.
#pragma once

#include <array>
#include <type_traits>

#include "base/shared_library.h"

namespace keel::topology::nvml {

using Result = int;
using Handle = struct NvmlDevice*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kNotSupported = 3;
inline constexpr Result kNoPermission = 4;
inline constexpr Result kDriverNotLoaded = 9;
inline constexpr Result kFunctionNotFound = 13;

inline constexpr unsigned kTextBytes = 96;  // Enough for a name, a UUID or a version.
inline constexpr unsigned kMaxLinks = 36;
inline constexpr int kEnabled = 1;
inline constexpr int kRemoteSwitch = 2;
inline constexpr unsigned kNodeScope = 0;
inline constexpr int kReadCapability = 0;

enum Ancestor : int {
  kBoard = 0,
  kOneSwitch = 10,
  kManySwitches = 20,
  kHostBridge = 30,
  kNode = 40,
  kSystem = 50,
};

enum PeerStatus : int {
  kChipsetUnsupported = 1,
  kGpuUnsupported = 2,
  kTopologyUnsupported = 3,
  kDisabledByKey = 4,
};

enum FabricStage : unsigned char { kNoFabric, kNotStarted, kInProgress, kCompleted };

struct PciInfo {
  std::array<char, 16> legacy_address;
  std::array<unsigned, 5> numbers;
  std::array<char, 32> address;
};

struct MemoryInfo {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct FabricInfo {
  std::array<unsigned char, 16> cluster;
  Result status;
  unsigned clique;
  FabricStage stage;
};

struct VersionedFabricInfo {
  unsigned version = sizeof(VersionedFabricInfo) | 2U << 24;
  FabricInfo info{};
  unsigned health = 0;
};

// X(member, symbol, type)
#define KEEL_NVML_FUNCTIONS(X)                                                              \
  X(init, nvmlInit_v2, Result());                                                           \
  X(shutdown, nvmlShutdown, Result());                                                      \
  X(driver_version, nvmlSystemGetDriverVersion, Result(char*, unsigned));                   \
  X(cuda_version, nvmlSystemGetCudaDriverVersion, Result(int*));                            \
  X(device_count, nvmlDeviceGetCount_v2, Result(unsigned*));                                \
  X(device_by_index, nvmlDeviceGetHandleByIndex_v2, Result(unsigned, Handle*));             \
  X(device_by_address, nvmlDeviceGetHandleByPciBusId_v2, Result(const char*, Handle*));     \
  X(name, nvmlDeviceGetName, Result(Handle, char*, unsigned));                              \
  X(uuid, nvmlDeviceGetUUID, Result(Handle, char*, unsigned));                              \
  X(pci_info, nvmlDeviceGetPciInfo_v3, Result(Handle, PciInfo*));                           \
  X(memory_info, nvmlDeviceGetMemoryInfo, Result(Handle, MemoryInfo*));                     \
  X(capability, nvmlDeviceGetCudaComputeCapability, Result(Handle, int*, int*));            \
  X(cpu_affinity, nvmlDeviceGetCpuAffinity, Result(Handle, unsigned, unsigned long*));      \
  X(memory_affinity, nvmlDeviceGetMemoryAffinity,                                           \
    Result(Handle, unsigned, unsigned long*, unsigned));                                    \
  X(pcie_generation, nvmlDeviceGetMaxPcieLinkGeneration, Result(Handle, unsigned*));        \
  X(pcie_width, nvmlDeviceGetCurrPcieLinkWidth, Result(Handle, unsigned*));                 \
  X(pcie_max_width, nvmlDeviceGetMaxPcieLinkWidth, Result(Handle, unsigned*));              \
  X(common_ancestor, nvmlDeviceGetTopologyCommonAncestor, Result(Handle, Handle, int*));    \
  X(peer_status, nvmlDeviceGetP2PStatus, Result(Handle, Handle, int, int*));                \
  X(link_state, nvmlDeviceGetNvLinkState, Result(Handle, unsigned, int*));                  \
  X(link_remote, nvmlDeviceGetNvLinkRemotePciInfo_v2, Result(Handle, unsigned, PciInfo*));  \
  X(link_remote_type, nvmlDeviceGetNvLinkRemoteDeviceType, Result(Handle, unsigned, int*)); \
  X(mig_mode, nvmlDeviceGetMigMode, Result(Handle, unsigned*, unsigned*));                  \
  X(mig_capacity, nvmlDeviceGetMaxMigDeviceCount, Result(Handle, unsigned*));               \
  X(mig_instance, nvmlDeviceGetMigDeviceHandleByIndex, Result(Handle, unsigned, Handle*));  \
  X(fabric_info, nvmlDeviceGetGpuFabricInfo, Result(Handle, FabricInfo*));                  \
  X(versioned_fabric_info, nvmlDeviceGetGpuFabricInfoV, Result(Handle, VersionedFabricInfo*))

// A function that an old library lacks returns kFunctionNotFound.
struct Api {
  SharedLibrary library;
  const char* (*error_string)(Result) = library.find_or<const char*(Result)>(
      "nvmlErrorString", [](Result) { return "unknown error"; });

#define KEEL_BIND_IF_THERE(member, symbol, type) \
  std::add_pointer_t<type> member =              \
      library.find_or<type>(#symbol, [](auto...) { return kFunctionNotFound; })
  KEEL_NVML_FUNCTIONS(KEEL_BIND_IF_THERE);
#undef KEEL_BIND_IF_THERE
};

}  // namespace keel::topology::nvml
