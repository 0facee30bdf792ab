// How a kernel reports wrong input. It then stays inside its tensors and makes its results NaN.
#pragma once

#include "device/basics.cuh"
#include "device/fault.h"

namespace keel::device {

inline constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000U);

// Keeps an earlier fault. One store writes the whole record, so threads that race cannot mix
// theirs.
KEEL_DEVICE void report(const FaultLog& log, FaultKind kind, i64 value, u32 size = 0) {
  const volatile u32& code = log.record->code;
  if (code != 0) return;
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(log.record), "l"(value),
               "l"(u64{u8(kind)} | u64{u8(log.op)} << 8 | u64{size} << 32)
               : "memory");
}

}  // namespace keel::device
