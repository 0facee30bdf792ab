#include "runtime/fault_log.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>
#include <optional>

#include "base/fault.h"
#include "runtime/driver.h"

namespace keel::runtime {
namespace {

using device::Fault;
using device::FaultRecord;

// Not a PerDevice, which would open the driver just to find that there is no record.
constexpr size_t kMostDevices = 256;
std::array<std::atomic<FaultRecord*>, kMostDevices> records;
thread_local bool leaves_faults = false;

FaultRecord* existing_record(int device) {
  const auto index = static_cast<size_t>(device);
  return index < records.size() ? records[index].load(std::memory_order_acquire) : nullptr;
}

// Never freed, since a captured graph may hold its address. With unified addressing, which every
// supported platform has, that address is the same on the host and on the GPU.
FaultRecord* make_record(int device) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (FaultRecord* record = existing_record(device)) return record;

  const RelaxedCaptureScope relaxed;
  const ContextScope context(device);
  void* memory = nullptr;
  check(driver().allocate_pinned(&memory, sizeof(FaultRecord), CU_MEMHOSTALLOC_DEVICEMAP),
        "map host memory for a GPU's faults");
  auto* record = new (memory) FaultRecord{};
  records.at(device).store(record, std::memory_order_release);
  return record;
}

// The exchange gives the fault to just one host thread, and fails if a kernel has put another in
// its place since the code was read.
std::optional<Fault> take_fault(FaultRecord& record) {
  const std::atomic_ref code(record.code);
  for (unsigned seen = code.load(); seen != 0;) {
    const long long value = std::atomic_ref(record.value).load();
    const unsigned size = std::atomic_ref(record.size).load();
    if (code.compare_exchange_weak(seen, 0)) {
      return Fault{.op = static_cast<device::Operator>(seen / 256),
                   .kind = static_cast<device::FaultKind>(seen % 256),
                   .value = value,
                   .size = size};
    }
  }
  return std::nullopt;
}

}  // namespace

device::FaultLog fault_log(int device, device::Operator op) {
  FaultRecord* record = existing_record(device);
  return {.record = record != nullptr ? record : make_record(device), .op = op};
}

void throw_recorded_fault(int device) {
  FaultRecord* record = existing_record(device);
  if (record == nullptr || leaves_faults) return;
  if (const std::optional<Fault> fault = take_fault(*record)) {
    throw_fault(
        *fault,
        fmt::format(". An earlier call on cuda:{} caused this error, and its results are not valid",
                    device));
  }
}

void leave_faults_to_other_threads() { leaves_faults = true; }

}  // namespace keel::runtime
