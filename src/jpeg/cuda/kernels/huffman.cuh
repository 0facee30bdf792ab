// Reading Huffman symbols, one thread to a stream.
#pragma once

#include "jpeg/cuda/kernels/arena.cuh"

namespace keel::jpeg::cuda {

// A lookup has two halves, so that a caller can start the next as soon as it knows the table, and
// do its bookkeeping while that is under way. Nothing but a shift lies between the two.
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

  KEEL_DEVICE u32 window() const { return window_; }  // The next 32 bits.

  KEEL_DEVICE u32 look_up(const u16* root) const { return root[window_ >> (32 - kRootBits)]; }

  // `links` is the table that a link in `entry` points into.
  KEEL_DEVICE Symbol take(u32 entry, const u16* links) {
    const u32 following = __funnelshift_l(third_, second_, bit_);
    Symbol symbol{entry, window_};
    if (symbol.length() == 0) {
      symbol.entry =
          links[symbol.link_start() + __funnelshift_l(window_ << kRootBits, 0, symbol.link_bits())];
    }
    window_ = __funnelshift_l(following, window_, symbol.entry);  // Shifts by the low 5 bits.
    return symbol;
  }

  // Must follow each `take`.
  KEEL_DEVICE void refill(const Symbol& taken) {
    const u32 before = bit_;
    bit_ += taken.length();
    if (((before ^ bit_) & 32) != 0) {
      second_ = third_;
      third_ = in_stream_order(fetched_);
      fetched_ = fetch(3);
    }
  }

  KEEL_DEVICE Symbol read(const u16* table) {
    const Symbol symbol = take(look_up(table), table);
    refill(symbol);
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

// In a flat area all MCUs are the same few bits. Two in a row that start the same 32 bits show
// that, and the MCUs after them can be compared instead of read.
class FlatRuns {
 public:
  // Call it at the start of each MCU. It moves the reader no further than `end`, and returns how
  // many MCUs it has passed.
  KEEL_DEVICE u32 pass(SymbolReader& reader, const u32* words, u32 end) {
    const u32 length = reader.bit() - last_bit_;
    u32 mcus = 0;
    if (reader.window() == last_window_ && length <= 32) {
      const u32 at_once = 32 / length;
      while (reader.bit() + at_once * length <= end && reader.window() == last_window_) {
        reader = SymbolReader(words, reader.bit() + at_once * length);
        mcus += at_once;
      }
    }
    last_bit_ = reader.bit();
    last_window_ = reader.window();
    return mcus;
  }

 private:
  u32 last_bit_ = 0U - 64;  // Too far back to count.
  u32 last_window_ = 0;
};

// Skimming needs no values, so it takes as many symbols of a block at once as have their codes in
// the root's bits. All but the last move fewer than kGroupReach coefficients, so a group that
// starts at least so far from the end of a block cannot run into the next.
inline constexpr u32 kGroupReach = 8;

KEEL_DEVICE u16 group_entry(const Lookup& first, const Lookup& ac, u32 bits) {
  Symbol group{first.entries[bits], 0};
  while (group.length() != 0 && group.length() < kRootBits && group.advance() < kGroupReach) {
    const Symbol next{ac.entries[(bits << group.length()) % (1U << kRootBits)], 0};
    const u32 code_end = group.length() + next.length() - next.value_bits();
    if (next.length() == 0 || code_end > kRootBits) break;
    group.entry =
        (group.advance() + next.advance()) << kAdvanceShift | (group.length() + next.length());
  }
  return static_cast<u16>(group.entry);
}

}  // namespace keel::jpeg::cuda
