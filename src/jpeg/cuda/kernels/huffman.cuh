// Reading Huffman symbols, one thread to a stream.
#pragma once

#include "jpeg/cuda/kernels/arena.cuh"

namespace keel::jpeg::cuda {

struct Symbol {
  u32 entry;
  u32 window;  // The 32 bits that it starts.

  KEEL_DEVICE u32 length() const { return entry % (1U << kValueBitsShift); }
  KEEL_DEVICE u32 value_bits() const { return (entry % (1U << kAdvanceShift)) >> kValueBitsShift; }
  KEEL_DEVICE u32 advance() const { return entry >> kAdvanceShift; }

  // Values that start with a zero bit are the negative ones.
  KEEL_DEVICE int value() const {
    const u32 mask = (1U << value_bits()) - 1;
    const u32 bits = (window >> (32 - length())) & mask;
    return static_cast<int>(2 * bits > mask ? bits : bits - mask);
  }
};

// One symbol's length gives the next one's bits with a single shift. Everything else, the fetch
// included, overlaps with the next lookup.
class SymbolReader {
 public:
  KEEL_DEVICE SymbolReader(const u32* words, u32 bit)
      : words_(words),
        bit_(bit),
        second_(in_stream_order(fetch(1))),
        third_(in_stream_order(fetch(2))),
        fetched_(fetch(3)),
        window_(__funnelshift_l(second_, in_stream_order(fetch(0)), bit)) {}

  KEEL_DEVICE u32 bit() const { return bit_; }

  KEEL_DEVICE Symbol read(const Lookup& table) {
    const u32 following = __funnelshift_l(third_, second_, bit_);
    Symbol symbol{table.entries[window_ >> (32 - kRootBits)], window_};
    if (symbol.length() == 0) {
      const u32 bits = (symbol.entry % (1U << kLinkTargetShift)) >> kLinkBitsShift;
      const u32 start = (1U << kRootBits) + 2 * (symbol.entry >> kLinkTargetShift);
      symbol.entry = table.entries[start + __funnelshift_l(window_ << kRootBits, 0, bits)];
    }
    window_ = __funnelshift_l(following, window_, symbol.entry);  // Shifts by the low 5 bits.

    const u32 before = bit_;
    bit_ += symbol.length();
    if (((before ^ bit_) & 32) != 0) {
      second_ = third_;
      third_ = in_stream_order(fetched_);
      fetched_ = fetch(3);
    }
    return symbol;
  }

 private:
  KEEL_DEVICE static u32 in_stream_order(u32 word) { return __byte_perm(word, 0, 0x0123); }
  KEEL_DEVICE u32 fetch(u32 ahead) const { return __ldg(words_ + bit_ / 32 + ahead); }

  const u32* words_;
  u32 bit_;
  u32 second_;  // The words after the one that holds `bit_`.
  u32 third_;
  u32 fetched_;
  u32 window_;
};

}  // namespace keel::jpeg::cuda
