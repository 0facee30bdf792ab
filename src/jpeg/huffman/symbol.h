// The Huffman lookups that the CPU and the GPU both decode with, so that they find the same damage.
// NVRTC compiles this too, so it includes nothing.
#pragma once

namespace keel::jpeg {

inline constexpr int kCoefficients = 64;

// A Huffman table, indexed by the next bits of the stream. Longer codes take a second lookup.
inline constexpr int kRootBits = 10;
inline constexpr int kLongestCode = 16;

// An entry for a symbol holds, from the lowest bit up:
//   5 bits  its length, with the value that follows the code
//   4 bits  the length of that value
//   7 bits  how far it moves through the block
// One whose length is zero is a link:
//   3 bits  how many more bits index the second table
//   8 bits  where that table starts, in pairs of entries after the root
inline constexpr int kValueBitsShift = 5;
inline constexpr int kAdvanceShift = 9;
inline constexpr int kLinkBitsShift = 5;
inline constexpr int kLinkTargetShift = 8;
inline constexpr int kEndOfBlock = 64;  // As an advance.
// What no code maps to. It has a value and overruns the block, as no sound symbol does.
inline constexpr unsigned short kNoSymbol =
    127 << kAdvanceShift | 1 << kValueBitsShift | kLongestCode;

// Codes are sorted by length, so few second tables mix lengths or have gaps: 256 symbols need under
// 512 entries.
struct alignas(16) Lookup {
  unsigned short entries[(1 << kRootBits) + 512];
};

struct LookupPair {
  Lookup dc;
  Lookup ac;
};

struct Symbol {
  unsigned entry;
  unsigned window;  // The 32 bits that it starts.

  constexpr unsigned length() const { return entry % (1U << kValueBitsShift); }
  constexpr unsigned value_bits() const {
    return (entry % (1U << kAdvanceShift)) >> kValueBitsShift;
  }
  constexpr unsigned advance() const { return entry >> kAdvanceShift; }

  constexpr unsigned link_bits() const {
    return (entry % (1U << kLinkTargetShift)) >> kLinkBitsShift;
  }
  constexpr unsigned link_start() const {
    return (1U << kRootBits) + 2 * (entry >> kLinkTargetShift);
  }

  // Those that follow the code.
  constexpr unsigned bits() const { return (window >> (32 - length())) & value_mask(); }
  constexpr unsigned value_mask() const { return (1U << value_bits()) - 1; }

  // Values that start with a zero bit are the negative ones.
  constexpr int value() const {
    return static_cast<int>(2 * bits() > value_mask() ? bits() : bits() - value_mask());
  }
};

}  // namespace keel::jpeg
