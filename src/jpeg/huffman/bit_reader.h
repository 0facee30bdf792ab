// Reads Huffman symbols and plain bits on the host.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "jpeg/huffman/symbol.h"

namespace keel::jpeg {

// The first of the eight bytes becomes the highest.
inline uint64_t load_in_stream_order(const uint8_t* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  if constexpr (std::endian::native == std::endian::little) word = __builtin_bswap64(word);
  return word;
}

// Refills without a branch, and after each lookup has started, so only a shift lies between two.
// The stream has no stuffing. It is fetched up to 16 bytes ahead.
class BitReader {
 public:
  BitReader(const uint8_t* stream, size_t bit) : stream_(stream), next_byte_(bit / 8) {
    refill();
    drop(bit % 8);
  }

  size_t bit() const { return 8 * next_byte_ - held_; }

  Symbol read(const Lookup& lookup) {
    Symbol symbol{lookup.entries[window_ >> (64 - kRootBits)], 0};
    refill();
    if (symbol.length() == 0) [[unlikely]] {
      symbol.entry =
          lookup.entries[symbol.link_start() + (window_ << kRootBits >> (64 - symbol.link_bits()))];
    }
    symbol.window = window_ >> 32;
    drop(symbol.length());
    return symbol;
  }

  // Shifts the next `count` bits, of which there are under 64, into the low end of `bits`.
  void append_to(uint64_t& bits, unsigned count) {
    if (count > kMostAtOnce) [[unlikely]] {
      refill();
      shift_into(bits, kMostAtOnce);
      count -= kMostAtOnce;
    }
    refill();
    shift_into(bits, count);
  }

  // The same, right after a symbol with at most one bit of value. That mostly leaves enough bits.
  void append_after_short_symbol(uint64_t& bits, unsigned count) {
    if (count > kLeastHeld - (kLongestCode + 1) - kRootBits) [[unlikely]]
      return append_to(bits, count);
    shift_into(bits, count);
  }

 private:
  static constexpr unsigned kLeastHeld = 56;  // The longest symbol, and the next one's root.
  static constexpr unsigned kMostAtOnce = 32;

  void shift_into(uint64_t& bits, unsigned count) {
    bits = bits << count | window_ >> 1 >> (63 - count);
    drop(count);
  }

  void refill() {
    window_ |= load_in_stream_order(stream_ + next_byte_) >> held_;
    next_byte_ += (63 - held_) / 8;
    held_ |= kLeastHeld;
  }

  void drop(unsigned bits) {
    window_ <<= bits;
    held_ -= bits;
  }

  const uint8_t* stream_;
  size_t next_byte_;
  uint64_t window_ = 0;  // The next bit is the highest.
  unsigned held_ = 0;
};

// The end of the data is looked for after each block: 64 symbols of under 4 bytes, and the bytes
// that the reader fetches ahead.
inline constexpr int kBlockPadding = 4 * kCoefficients + 32;

}  // namespace keel::jpeg
