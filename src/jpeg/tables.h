// The tables that a file has defined so far. They stay in the file until a scan uses them.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "jpeg/header.h"
#include "jpeg/markers.h"

namespace keel::jpeg {

// Everything here throws BadFile where libjpeg-turbo stops.
class Tables {
 public:
  enum Class : uint8_t { kDc, kAc };

  void read_quantization(Segment segment);
  void read_huffman(Segment segment);

  std::array<uint16_t, 64> quantization(int slot) const;

  bool has_huffman(Class kind, int slot) const;

  // The standard's table, if slot 0 or 1 is empty.
  HuffmanTable huffman(Class kind, int slot) const;

 private:
  static constexpr int kSlots = 4;
  using Slots = std::array<std::span<const uint8_t>, kSlots>;

  Slots quantization_;            // 64 bytes, or 64 big-endian words.
  std::array<Slots, 2> huffman_;  // 16 counts, then the symbols.
};

}  // namespace keel::jpeg
