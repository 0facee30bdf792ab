// A double of libnvidia-ml.so.1, written against the real header. It numbers the GPUs backwards, so
// that whoever takes its index for CUDA's gets the wrong one.
#include <nvml.h>

#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "machine.h"

namespace {

using fake::machine;

constexpr int kMigSlots = 7;

nvmlDevice_t handle_of(fake::Part part) {
  return std::bit_cast<nvmlDevice_t>(fake::Part{part.gpu + 1, part.instance});
}

fake::Part part_in(nvmlDevice_t handle) {
  const auto part = std::bit_cast<fake::Part>(handle);
  return {part.gpu - 1, part.instance};
}

const fake::Gpu& gpu_in(nvmlDevice_t handle) { return part_in(handle).board(); }

template <class Result, class Value>
nvmlReturn_t answer(Result* result, Value value) {
  const std::scoped_lock lock(machine().mutex);
  if (machine().nvml_users == 0) return NVML_ERROR_UNINITIALIZED;
  *result = value;
  return NVML_SUCCESS;
}

nvmlReturn_t answer_text(char* text, unsigned size, const std::string& value) {
  if (value.size() >= size) return NVML_ERROR_INSUFFICIENT_SIZE;
  std::memcpy(text, value.c_str(), value.size() + 1);
  return NVML_SUCCESS;
}

nvmlReturn_t answer_range(unsigned long* mask, unsigned words, int first, int last) {
  std::memset(mask, 0, words * sizeof(*mask));
  for (int bit = first; bit <= last; ++bit) mask[bit / 64] |= 1UL << (bit % 64);
  return NVML_SUCCESS;
}

// NVML has eight digits in the domain, and capitals.
nvmlReturn_t answer_address(nvmlPciInfo_t* info, std::string address) {
  for (char& letter : address) letter = std::toupper(letter);
  return answer_text(info->busId, sizeof(info->busId), "0000" + address);
}

template <class Info>
nvmlReturn_t answer_fabric(nvmlDevice_t device, Info* info) {
  if (gpu_in(device).capability < 90) return NVML_ERROR_NOT_SUPPORTED;
  // A GPU on its own machine's NVSwitch registers too, and is given a cluster of all zeros.
  info->cliqueId = gpu_in(device).clique;
  std::memset(info->clusterUuid, info->cliqueId == 0 ? 0 : 0xcc, sizeof(info->clusterUuid));
  info->status = machine().has("failed_fabric") ? NVML_ERROR_TIMEOUT : NVML_SUCCESS;
  return answer(&info->state, gpu_in(device).switch_links == 0 ? NVML_GPU_FABRIC_STATE_NOT_SUPPORTED
                              : machine().has("starting_fabric") ? NVML_GPU_FABRIC_STATE_IN_PROGRESS
                                                                 : NVML_GPU_FABRIC_STATE_COMPLETED);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
nvmlReturn_t nvmlInit() {
  const std::scoped_lock lock(machine().mutex);
  if (machine().has("mismatched_driver")) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
  if (machine().gpus.empty()) return NVML_ERROR_DRIVER_NOT_LOADED;
  ++machine().nvml_users;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown() {
  const std::scoped_lock lock(machine().mutex);
  --machine().nvml_users;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result) {
  return result == NVML_ERROR_LIB_RM_VERSION_MISMATCH ? "Driver/library version mismatch"
         : result == NVML_ERROR_GPU_IS_LOST           ? "GPU is lost"
                                                      : "Driver Not Loaded";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned size) {
  return answer_text(version, size, "570.86.15");
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int* version) { return answer(version, 12080); }

nvmlReturn_t nvmlDeviceGetCount(unsigned* count) { return answer(count, machine().gpus.size()); }

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t* device) {
  if (index == 0 && machine().has("lost_gpu")) return NVML_ERROR_GPU_IS_LOST;
  return answer(device, handle_of({static_cast<int>(machine().gpus.size() - 1 - index)}));
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char* address, nvmlDevice_t* device) {
  for (int gpu = 0; gpu < std::ssize(machine().gpus); ++gpu) {
    if (machine().gpus[gpu].address == address) return answer(device, handle_of({gpu}));
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned size) {
  return answer_text(name, size, part_in(device).name());
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned size) {
  const fake::Part part = part_in(device);
  std::snprintf(uuid, size, "%s-%02x%02x0000-0000-0000-0000-0000000000ff",
                part.instance == 0 ? "GPU" : "MIG", part.uuid()[0], part.uuid()[1]);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t device, nvmlPciInfo_t* info) {
  return answer_address(info, gpu_in(device).address);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  if (part_in(device).instance != 0) return answer(&memory->total, 10LL << 30);
  if (gpu_in(device).instances != 0) return NVML_ERROR_NO_PERMISSION;
  return answer(&memory->total, gpu_in(device).memory_gib << 30);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  *minor = gpu_in(device).capability % 10;
  return answer(major, gpu_in(device).capability / 10);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long* mask) {
  return answer_range(mask, words, gpu_in(device).cpus[0], gpu_in(device).cpus[1]);
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned words, unsigned long* mask,
                                         nvmlAffinityScope_t) {
  return answer_range(mask, words, gpu_in(device).numa, gpu_in(device).numa);
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t, unsigned* generation) {
  return answer(generation, 4);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* width) {
  return answer(width, gpu_in(device).width);
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t, unsigned* width) {
  return answer(width, 16);
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t from, nvmlDevice_t to,
                                                 nvmlGpuTopologyLevel_t* level) {
  const fake::Gpu& a = gpu_in(from);
  const fake::Gpu& b = gpu_in(to);
  return answer(level, a.numa != b.numa           ? NVML_TOPOLOGY_SYSTEM
                       : a.place[0] != b.place[0] ? NVML_TOPOLOGY_NODE
                       : a.place[1] != b.place[1] ? NVML_TOPOLOGY_HOSTBRIDGE
                       : a.place[2] != b.place[2] ? NVML_TOPOLOGY_MULTIPLE
                                                  : NVML_TOPOLOGY_SINGLE);
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t from, nvmlDevice_t to, nvmlGpuP2PCapsIndex_t,
                                    nvmlGpuP2PStatus_t* status) {
  return answer(status, gpu_in(from).name != gpu_in(to).name ? NVML_P2P_STATUS_GPU_NOT_SUPPORTED
                        : gpu_in(from).numa != gpu_in(to).numa
                            ? NVML_P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED
                            : NVML_P2P_STATUS_OK);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link,
                                      nvmlEnableState_t* state) {
  const unsigned links = gpu_in(device).switch_links + gpu_in(device).bridge_links;
  if (link >= links) return links == 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_ERROR_INVALID_ARGUMENT;
  const bool is_down = machine().has("a_link_down") && part_in(device).gpu == 0 && link == 1;
  return answer(state, is_down ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t device, unsigned, nvmlPciInfo_t* info) {
  if (gpu_in(device).clique != 0) return NVML_ERROR_NOT_SUPPORTED;  // It is in another tray.
  for (const fake::Gpu& other : machine().gpus) {
    if (other.bridge_links != 0 && &other != &gpu_in(device)) {
      return answer_address(info, other.address);
    }
  }
  return answer_address(info, "0000:f0:00.0");
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned,
                                                 nvmlIntNvLinkDeviceType_t* type) {
  return answer(type, gpu_in(device).switch_links != 0 ? NVML_NVLINK_DEVICE_TYPE_SWITCH
                                                       : NVML_NVLINK_DEVICE_TYPE_GPU);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  *pending = gpu_in(device).instances != 0 ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
  return answer(current, *pending);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t, unsigned* count) {
  return answer(count, kMigSlots);
}

// Every other slot is empty.
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot,
                                                 nvmlDevice_t* instance) {
  const int number = slot / 2 + 1;
  if (slot % 2 != 0 || number > gpu_in(device).instances) return NVML_ERROR_NOT_FOUND;
  return answer(instance, handle_of({part_in(device).gpu, number}));
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t* info) {
  if (!machine().has("only_first_fabric_query")) return NVML_ERROR_DEPRECATED;
  return answer_fabric(device, info);
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t* info) {
  if (info->version != nvmlGpuFabricInfo_v2 || machine().has("only_first_fabric_query")) {
    return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  }
  return answer_fabric(device, reinterpret_cast<nvmlGpuFabricInfo_v2_t*>(info));
}
// NOLINTEND(readability-identifier-naming)
