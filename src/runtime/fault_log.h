// Each GPU's record of the first wrong value that a kernel has met. It lies in mapped host memory,
// so the host reads it without waiting for the GPU.
#pragma once

#include "device/fault.h"

namespace keel::runtime {

// What a kernel of `op` passes to device::report. The record is made on first use, which is legal
// during graph capture, and never moves.
device::FaultLog fault_log(int device, device::Operator op);

// If the device has a fault on record, clears it and throws std::invalid_argument. Otherwise it
// costs two loads and no call of the driver. CallStream does this for every operator.
void throw_recorded_fault(int device);

}  // namespace keel::runtime
