// A word from every few hundred bytes of a stream, in which `stage_hints` looks for repetition.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jpeg/huffman/bit_reader.h"

namespace keel::jpeg::cuda {

class Samples {
 public:
  static constexpr unsigned kStride = 256;

  // At even steps, two samples might never lie a whole number of periods apart. The offset is under
  // 64, so that a word there lies within its stride.
  static unsigned place_of(unsigned sample) {
    const unsigned stretch = sample * kStride;
    return stretch + (stretch * stretch * 0x9e3779b9 >> 26);
  }

  explicit Samples(size_t most_bytes) : words_(most_bytes / kStride) {}

  // `bytes` holds whole strides, from `sample`'s on. Reading a large file again once it has left
  // the cache would take a third as long as copying it.
  void take(unsigned sample, std::span<const uint8_t> bytes) {
    for (unsigned i = 0; i < bytes.size() / kStride; ++i) {
      words_[sample + i] = load_in_stream_order(&bytes[place_of(sample + i) - sample * kStride]);
    }
  }

  uint64_t operator[](unsigned sample) const { return words_[sample]; }

 private:
  std::vector<uint64_t> words_;
};

}  // namespace keel::jpeg::cuda
