// A matrix of bytes in shared memory, for cp.async to fill and ldmatrix to read. The host can run
// this too.
#pragma once

#include "device/basics.cuh"

namespace keel::device {

// Its 16-byte chunks are permuted in each row, so that the same chunk of eight neighbouring rows
// covers all the banks.
template <int kRows, int kBytes>
struct ByteTile {
  static constexpr int kHeight = kRows;
  static constexpr int kChunks = kBytes / 16;
  static_assert(kChunks == 4 || kChunks % 8 == 0);

  uint4 chunks[kRows][kChunks];

  // `first_row` and `first_chunk` are multiples of 8, and apart so that a loop over them needs no
  // new permutation.
  KEEL_DEVICE const uint4& at(u32 first_row, u32 row, u32 chunk, u32 first_chunk = 0) const {
    return chunks[first_row + row][first_chunk + permuted(row, chunk)];
  }

  KEEL_DEVICE void put(u32 row, u32 chunk, uint4 bytes) {
    chunks[row][permuted(row, chunk)] = bytes;
  }

  template <class Element>
  KEEL_DEVICE void put_element(u32 row, u32 column, Element element) {
    constexpr u32 kInChunk = sizeof(uint4) / sizeof(Element);
    reinterpret_cast<Element*>(&chunks[row][permuted(row, column / kInChunk)])[column % kInChunk] =
        element;
  }

 private:
  KEEL_DEVICE static u32 permuted(u32 row, u32 chunk) {
    return chunk ^ (kChunks == 4 ? row / 2 % 4 : row % 8);
  }
};

}  // namespace keel::device
