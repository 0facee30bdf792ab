// Eight samples of a row, and their form in memory.
#pragma once

#include "device/basics.cuh"

namespace keel::jpeg::cuda {

using namespace device;

KEEL_DEVICE uint2 pack_bytes(const int* values) {
  const auto word = [](const int* four) {
    return __byte_perm(__byte_perm(four[0], four[1], 0x40), __byte_perm(four[2], four[3], 0x40),
                       0x5410);
  };
  return {word(values), word(values + 4)};
}

KEEL_DEVICE int byte_of(u32 word, int index) {
  return static_cast<int>(__byte_perm(word, 0, 0x4440 + index));
}

KEEL_DEVICE int byte_of(uint2 words, int index) {
  return byte_of(index < 4 ? words.x : words.y, index % 4);
}

}  // namespace keel::jpeg::cuda
