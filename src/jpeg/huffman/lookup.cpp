#include "jpeg/huffman/lookup.h"

#include <algorithm>
#include <array>
#include <span>
#include <type_traits>

namespace keel::jpeg {
namespace {

constexpr int kTailBits = kLongestCode - kRootBits;
constexpr int kEntries = std::extent_v<decltype(Lookup::entries)>;
constexpr int kFilledAtOnce = 8;

struct Code {
  int bits;  // Padded with zeros to the longest length.
  int length;
  uint16_t entry;

  int root() const { return bits >> kTailBits; }
};

uint16_t entry_of(int code_length, int symbol, Coding coding) {
  constexpr int kSixteenZeros = 0xf0;
  int value_bits = symbol % 16;
  int advance = symbol / 16 + 1;
  if (coding != Coding::kDc && value_bits == 0 && symbol != kSixteenZeros) {
    advance = kEndOfBlock;
    if (coding == Coding::kBand) value_bits = symbol / 16;
  }
  return static_cast<uint16_t>(advance << kAdvanceShift | value_bits << kValueBitsShift |
                               (code_length + value_bits));
}

std::span<const Code> list_codes(const HuffmanTable& table, Coding coding,
                                 std::array<Code, 256>& codes) {
  size_t count = 0;
  int bits = 0;
  for (int length = 1; length <= kLongestCode; ++length) {
    for (int i = 0; i < table.counts[length - 1]; ++i, ++count) {
      codes.at(count) = {bits, length, entry_of(length, table.symbols.at(count), coding)};
      bits += 1 << (kLongestCode - length);
    }
  }
  return std::span(codes).first(count);
}

// In whole vectors, since every file needs its own lookups. Codes come in the order of their
// entries, so the next one overwrites the excess.
void fill_at_least(int count, uint16_t* entries, uint16_t entry) {
  for (int done = 0; done < count; done += kFilledAtOnce) {
    std::fill_n(entries + done, kFilledAtOnce, entry);
  }
}

}  // namespace

void build_lookup(const HuffmanTable& table, Coding coding, Lookup& lookup) {
  std::array<Code, 256> storage;
  std::span<const Code> codes = list_codes(table, coding, storage);
  int filled = 0;
  for (; !codes.empty() && codes.front().length <= kRootBits; codes = codes.subspan(1)) {
    const int entries = 1 << (kRootBits - codes.front().length);
    fill_at_least(entries, lookup.entries + filled, codes.front().entry);
    filled += entries;
  }
  fill_at_least(kEntries - kFilledAtOnce - filled, lookup.entries + filled, kNoSymbol);
  fill_at_least(kFilledAtOnce, lookup.entries + kEntries - kFilledAtOnce, kNoSymbol);

  // Each root of longer codes gets a table that is just wide enough for the longest of them.
  for (int start = 0; !codes.empty();) {
    const int root = codes.front().root();
    const std::span group(codes.begin(),
                          std::ranges::find_if(codes, [&](auto& c) { return c.root() != root; }));
    const int longest = group.back().length;
    const int width = longest - kRootBits;
    lookup.entries[root] = (start / 2) << kLinkTargetShift | width << kLinkBitsShift;
    for (const Code& code : group) {
      const int index = (code.bits % (1 << kTailBits)) >> (kTailBits - width);
      std::fill_n(lookup.entries + (1 << kRootBits) + start + index, 1 << (longest - code.length),
                  code.entry);
    }
    start += 1 << width;
    codes = codes.subspan(group.size());
  }
}

void build_lookups(const ScanComponent& component, LookupPair& lookups) {
  build_lookup(component.dc, Coding::kDc, lookups.dc);
  build_lookup(component.ac, Coding::kAc, lookups.ac);
}

}  // namespace keel::jpeg
