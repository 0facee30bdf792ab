// A word from every few hundred bytes of a stream, in which `stage_hints` looks for repetition.
#pragma once

#include <cstdint>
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

  Samples(const uint8_t* stream, size_t most_bytes)
      : stream_(stream), words_(most_bytes / kStride) {}

  // Call it as the stream grows, or when it is cut back. Reading a large file again once it has
  // left the cache would take a third as long as copying it.
  void take_up_to(const uint8_t* end) {
    const auto count = static_cast<unsigned>((end - stream_) / kStride);
    for (unsigned i = taken_; i < count; ++i) {
      words_[i] = load_in_stream_order(stream_ + place_of(i));
    }
    taken_ = count;
  }

  uint64_t operator[](unsigned sample) const { return words_[sample]; }

 private:
  const uint8_t* stream_;
  std::vector<uint64_t> words_;
  unsigned taken_ = 0;
};

}  // namespace keel::jpeg::cuda
