// Work on the bits of a register. The host can run it too.
#pragma once

#include "device/basics.cuh"

namespace keel::device {

// The bits of `chosen` under the mask, and those of `others` elsewhere. From the plain expression
// the compiler makes two instructions, one for the mask and one for its complement.
template <u32 kMask>
KEEL_DEVICE u32 select_bits(u32 chosen, u32 others) {
#ifdef __CUDACC__
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(chosen), "r"(others), "n"(kMask));
  return bits;
#else
  return (chosen & kMask) | (others & ~kMask);
#endif
}

// For the positions of a 2:4 sparse matrix. The tensor cores do not define the zero nibble of an
// empty group, so make its second position 1.
KEEL_DEVICE u32 without_zero_nibbles(u32 nibbles) { return nibbles | (~nibbles >> 1 & 0x44444444); }

}  // namespace keel::device
