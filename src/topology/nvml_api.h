// The part of nvml.h that the queries use, so that they build with no toolkit.
// tests/topology/vendor_headers.cpp checks it against the real header.
#pragma once

#include <array>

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

// X(member, symbol, parameters). Each returns a Result.
#define KEEL_NVML_FUNCTIONS(X)                                                                  \
  X(init, nvmlInit_v2, ())                                                                      \
  X(shutdown, nvmlShutdown, ())                                                                 \
  X(driver_version, nvmlSystemGetDriverVersion, (char*, unsigned))                              \
  X(cuda_version, nvmlSystemGetCudaDriverVersion, (int*))                                       \
  X(device_count, nvmlDeviceGetCount_v2, (unsigned*))                                           \
  X(device_by_index, nvmlDeviceGetHandleByIndex_v2, (unsigned, Handle*))                        \
  X(device_by_address, nvmlDeviceGetHandleByPciBusId_v2, (const char*, Handle*))                \
  X(name, nvmlDeviceGetName, (Handle, char*, unsigned))                                         \
  X(uuid, nvmlDeviceGetUUID, (Handle, char*, unsigned))                                         \
  X(pci_info, nvmlDeviceGetPciInfo_v3, (Handle, PciInfo*))                                      \
  X(memory_info, nvmlDeviceGetMemoryInfo, (Handle, MemoryInfo*))                                \
  X(capability, nvmlDeviceGetCudaComputeCapability, (Handle, int*, int*))                       \
  X(cpu_affinity, nvmlDeviceGetCpuAffinity, (Handle, unsigned, unsigned long*))                 \
  X(memory_affinity, nvmlDeviceGetMemoryAffinity, (Handle, unsigned, unsigned long*, unsigned)) \
  X(pcie_generation, nvmlDeviceGetMaxPcieLinkGeneration, (Handle, unsigned*))                   \
  X(pcie_width, nvmlDeviceGetCurrPcieLinkWidth, (Handle, unsigned*))                            \
  X(pcie_max_width, nvmlDeviceGetMaxPcieLinkWidth, (Handle, unsigned*))                         \
  X(common_ancestor, nvmlDeviceGetTopologyCommonAncestor, (Handle, Handle, int*))               \
  X(peer_status, nvmlDeviceGetP2PStatus, (Handle, Handle, int, int*))                           \
  X(link_state, nvmlDeviceGetNvLinkState, (Handle, unsigned, int*))                             \
  X(link_remote, nvmlDeviceGetNvLinkRemotePciInfo_v2, (Handle, unsigned, PciInfo*))             \
  X(link_remote_type, nvmlDeviceGetNvLinkRemoteDeviceType, (Handle, unsigned, int*))            \
  X(mig_mode, nvmlDeviceGetMigMode, (Handle, unsigned*, unsigned*))                             \
  X(mig_capacity, nvmlDeviceGetMaxMigDeviceCount, (Handle, unsigned*))                          \
  X(mig_instance, nvmlDeviceGetMigDeviceHandleByIndex, (Handle, unsigned, Handle*))             \
  X(fabric_info, nvmlDeviceGetGpuFabricInfo, (Handle, FabricInfo*))                             \
  X(versioned_fabric_info, nvmlDeviceGetGpuFabricInfoV, (Handle, VersionedFabricInfo*))

// A function that an old library lacks returns kFunctionNotFound.
struct Api {
  SharedLibrary library;
  const char* (*error_string)(Result) = library.find_or<const char*(Result)>(
      "nvmlErrorString", [](Result) { return "unknown error"; });

#define KEEL_MEMBER(member, symbol, parameters) \
  Result(*member) parameters =                  \
      library.find_or<Result parameters>(#symbol, [](auto...) { return kFunctionNotFound; });
  KEEL_NVML_FUNCTIONS(KEEL_MEMBER)
#undef KEEL_MEMBER
};

}  // namespace keel::topology::nvml
