// Each GPU's record of the first wrong value that a kernel has met. It lies in mapped host memory,
// so the host reads it without waiting for the GPU.
#pragma once

#include "device/fault.h"

namespace keel::runtime {

// What a kernel of `op` passes to device::report. The record is made on first use, which is legal
// during graph capture, and never moves.
device::FaultLog fault_log(int device, device::Operator op);

// If the device has a fault on record, clears it and throws std::invalid_argument. Otherwise it
// costs a few loads and no call of the driver. CallStream does this for every operator.
void throw_recorded_fault(int device);

// From now on, `throw_recorded_fault` does nothing on this thread. It is for a thread that works
// ahead of the program, which may discard that work and would lose a fault with it.
void leave_faults_to_other_threads();

}  // namespace keel::runtime
