// Compiles only if what src/topology declares for itself agrees with the vendors' own headers.
#include <cuda.h>
#include <hip/hip_runtime_api.h>
#include <nvml.h>

#include <cstddef>

#include "base/vendor_types.h"
#include "topology/cuda_api.h"
#include "topology/hip_api.h"
#include "topology/nvml_api.h"

namespace keel {

namespace cuda = topology::cuda;
namespace hip = topology::hip;
namespace nvml = topology::nvml;

#define SAME_LAYOUT(Theirs, Ours)                                                    \
  static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours)); \
  KEEL_SPELLED_AS(Theirs, Ours)
#define SAME_FIELD(Theirs, theirs, Ours, ours)                      \
  static_assert(offsetof(Theirs, theirs) == offsetof(Ours, ours) && \
                sizeof(Theirs{}.theirs) == sizeof(Ours{}.ours))
#define SAME_VALUE(theirs, ours) static_assert(static_cast<long>(theirs) == static_cast<long>(ours))

SAME_LAYOUT(CUcontext, cuda::Context);
SAME_LAYOUT(CUstream, cuda::Stream);
SAME_LAYOUT(CUuuid, cuda::Uuid);
SAME_LAYOUT(CUmemFabricHandle, cuda::FabricHandle);
SAME_LAYOUT(CUmemAllocationProp, cuda::AllocationProperties);
SAME_FIELD(CUmemAllocationProp, type, cuda::AllocationProperties, type);
SAME_FIELD(CUmemAllocationProp, requestedHandleTypes, cuda::AllocationProperties, handle_types);
SAME_FIELD(CUmemAllocationProp, location.type, cuda::AllocationProperties, location_type);
SAME_FIELD(CUmemAllocationProp, location.id, cuda::AllocationProperties, location);
SAME_FIELD(CUmemAllocationProp, allocFlags, cuda::AllocationProperties, flags);
SAME_VALUE(CUDA_SUCCESS, cuda::kSuccess);
SAME_VALUE(CUDA_ERROR_OUT_OF_MEMORY, cuda::kOutOfMemory);
SAME_VALUE(CUDA_ERROR_STUB_LIBRARY, cuda::kStubLibrary);
SAME_VALUE(CUDA_ERROR_NO_DEVICE, cuda::kNoDevice);
SAME_VALUE(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, cuda::kPeerAccessAlreadyEnabled);
SAME_VALUE(CUDA_ERROR_NOT_PERMITTED, cuda::kNotPermitted);
SAME_VALUE(CU_STREAM_NON_BLOCKING, cuda::kNonBlockingStream);
SAME_VALUE(CU_MEM_ALLOCATION_TYPE_PINNED, cuda::kPinnedAllocation);
SAME_VALUE(CU_MEM_HANDLE_TYPE_FABRIC, cuda::kFabricHandleType);
SAME_VALUE(CU_MEM_LOCATION_TYPE_DEVICE, cuda::kDeviceLocation);
SAME_VALUE(CU_MEM_ALLOC_GRANULARITY_MINIMUM, cuda::kMinimumGranularity);

SAME_LAYOUT(nvmlDevice_t, nvml::Handle);
SAME_LAYOUT(nvmlPciInfo_t, nvml::PciInfo);
SAME_FIELD(nvmlPciInfo_t, busId, nvml::PciInfo, address);
SAME_LAYOUT(nvmlMemory_t, nvml::MemoryInfo);
SAME_FIELD(nvmlMemory_t, total, nvml::MemoryInfo, total);
SAME_LAYOUT(nvmlGpuFabricInfo_t, nvml::FabricInfo);
SAME_FIELD(nvmlGpuFabricInfo_t, clusterUuid, nvml::FabricInfo, cluster);
SAME_FIELD(nvmlGpuFabricInfo_t, status, nvml::FabricInfo, status);
SAME_FIELD(nvmlGpuFabricInfo_t, cliqueId, nvml::FabricInfo, clique);
SAME_FIELD(nvmlGpuFabricInfo_t, state, nvml::FabricInfo, stage);
// The function is declared with the newest version of the struct, and takes any that says its own.
KEEL_SPELLED_AS(nvmlGpuFabricInfoV_t, nvml::VersionedFabricInfo);
SAME_VALUE(nvmlGpuFabricInfo_v2, nvml::VersionedFabricInfo{}.version);
SAME_FIELD(nvmlGpuFabricInfo_v2_t, version, nvml::VersionedFabricInfo, version);
SAME_FIELD(nvmlGpuFabricInfo_v2_t, clusterUuid, nvml::VersionedFabricInfo, info.cluster);
SAME_FIELD(nvmlGpuFabricInfo_v2_t, status, nvml::VersionedFabricInfo, info.status);
SAME_FIELD(nvmlGpuFabricInfo_v2_t, cliqueId, nvml::VersionedFabricInfo, info.clique);
SAME_FIELD(nvmlGpuFabricInfo_v2_t, state, nvml::VersionedFabricInfo, info.stage);
SAME_VALUE(NVML_SUCCESS, nvml::kSuccess);
SAME_VALUE(NVML_ERROR_NOT_SUPPORTED, nvml::kNotSupported);
SAME_VALUE(NVML_ERROR_NO_PERMISSION, nvml::kNoPermission);
SAME_VALUE(NVML_ERROR_DRIVER_NOT_LOADED, nvml::kDriverNotLoaded);
SAME_VALUE(NVML_ERROR_FUNCTION_NOT_FOUND, nvml::kFunctionNotFound);
SAME_VALUE(NVML_FEATURE_ENABLED, nvml::kEnabled);
SAME_VALUE(NVML_DEVICE_MIG_ENABLE, nvml::kEnabled);
SAME_VALUE(NVML_NVLINK_DEVICE_TYPE_SWITCH, nvml::kRemoteSwitch);
SAME_VALUE(NVML_AFFINITY_SCOPE_NODE, nvml::kNodeScope);
SAME_VALUE(NVML_P2P_CAPS_INDEX_READ, nvml::kReadCapability);
SAME_VALUE(NVML_TOPOLOGY_INTERNAL, nvml::kBoard);
SAME_VALUE(NVML_TOPOLOGY_SINGLE, nvml::kOneSwitch);
SAME_VALUE(NVML_TOPOLOGY_MULTIPLE, nvml::kManySwitches);
SAME_VALUE(NVML_TOPOLOGY_HOSTBRIDGE, nvml::kHostBridge);
SAME_VALUE(NVML_TOPOLOGY_NODE, nvml::kNode);
SAME_VALUE(NVML_TOPOLOGY_SYSTEM, nvml::kSystem);
SAME_VALUE(NVML_P2P_STATUS_CHIPSET_NOT_SUPPORED, nvml::kChipsetUnsupported);
SAME_VALUE(NVML_P2P_STATUS_GPU_NOT_SUPPORTED, nvml::kGpuUnsupported);
SAME_VALUE(NVML_P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED, nvml::kTopologyUnsupported);
SAME_VALUE(NVML_P2P_STATUS_DISABLED_BY_REGKEY, nvml::kDisabledByKey);
SAME_VALUE(NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, nvml::kNoFabric);
SAME_VALUE(NVML_GPU_FABRIC_STATE_NOT_STARTED, nvml::kNotStarted);
SAME_VALUE(NVML_GPU_FABRIC_STATE_IN_PROGRESS, nvml::kInProgress);
SAME_VALUE(NVML_GPU_FABRIC_STATE_COMPLETED, nvml::kCompleted);
static_assert(NVML_NVLINK_MAX_LINKS <= nvml::kMaxLinks);
static_assert(NVML_DEVICE_NAME_V2_BUFFER_SIZE <= nvml::kTextBytes);
static_assert(NVML_DEVICE_UUID_V2_BUFFER_SIZE <= nvml::kTextBytes);
static_assert(NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE <= nvml::kTextBytes);

SAME_LAYOUT(hipStream_t, hip::Stream);
SAME_LAYOUT(hipUUID, hip::Uuid);
SAME_VALUE(hipSuccess, hip::kSuccess);
SAME_VALUE(hipErrorNoDevice, hip::kNoDevice);
SAME_VALUE(hipErrorPeerAccessAlreadyEnabled, hip::kPeerAccessAlreadyEnabled);
SAME_VALUE(hipStreamNonBlocking, hip::kNonBlockingStream);
SAME_VALUE(hipMemcpyDefault, hip::kInferDirection);

namespace topology::cuda {
KEEL_CUDA_FUNCTIONS(KEEL_SAME_TYPE);
}

namespace topology::nvml {
KEEL_NVML_FUNCTIONS(KEEL_SAME_TYPE);
}

namespace topology::hip {
KEEL_HIP_FUNCTIONS(KEEL_SAME_TYPE);
}

}  // namespace keel
