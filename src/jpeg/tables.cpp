#include "jpeg/tables.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "jpeg/standard_tables.h"

namespace keel::jpeg {
namespace {

constexpr size_t kLengths = 16;
constexpr size_t kMostSymbols = 256;
constexpr int kLargestDcSymbol = 15;

// Whether the codes fit their lengths and leave the one of all ones free.
bool is_prefix_code(std::span<const uint8_t> counts) {
  int used = 0;
  for (const int count : counts) used = 2 * used + count;
  return used < 1 << kLengths;
}

const char* name_of(Tables::Class kind) { return kind == Tables::kDc ? "DC" : "AC"; }

}  // namespace

void Tables::read_quantization(Segment segment) {
  while (!segment.empty()) {
    const auto [wide, slot] = segment.nibbles();
    if (slot >= kSlots) refuse("it defines quantisation table {}, and the last is 3", slot);
    quantization_[slot] = segment.take(wide != 0 ? 128 : 64);
  }
}

void Tables::read_huffman(Segment segment) {
  while (!segment.empty()) {
    const auto [kind, slot] = segment.nibbles();
    if (kind > kAc || slot >= kSlots) {
      refuse("it defines Huffman table {} of class {}, and the last is 3 of class 1", slot, kind);
    }
    const auto counts = Segment(segment).take(kLengths);
    const size_t symbols = std::accumulate(counts.begin(), counts.end(), size_t{0});
    if (symbols > kMostSymbols) refuse("it has a Huffman table of {} symbols", symbols);
    huffman_[kind][slot] = segment.take(kLengths + symbols);
  }
}

std::array<uint16_t, 64> Tables::quantization(int slot) const {
  if (slot >= kSlots || quantization_[slot].empty()) {
    refuse("it uses quantisation table {} and does not define it", slot);
  }
  const auto bytes = quantization_[slot];
  std::array<uint16_t, 64> table{};
  if (bytes.size() == table.size()) {
    std::ranges::copy(bytes, table.begin());
  } else {
    for (size_t i = 0; i < table.size(); ++i) table[i] = bytes[2 * i] << 8 | bytes[2 * i + 1];
  }
  return table;
}

bool Tables::has_huffman(Class kind, int slot) const {
  return slot < kSlots && !huffman_[kind][slot].empty();
}

HuffmanTable Tables::huffman(Class kind, int slot) const {
  if (!has_huffman(kind, slot)) {
    if (slot > 1) refuse("it uses {} Huffman table {} and does not define it", name_of(kind), slot);
    return kind == kDc ? kStandardDcTables[slot] : kStandardAcTables[slot];
  }
  const auto counts = huffman_[kind][slot].first(kLengths);
  const auto symbols = huffman_[kind][slot].subspan(kLengths);
  if (!is_prefix_code(counts)) {
    refuse("its {} Huffman table {} has more codes than fit their lengths", name_of(kind), slot);
  }
  if (kind == kDc && !symbols.empty() && std::ranges::max(symbols) > kLargestDcSymbol) {
    refuse("its DC Huffman table {} has a symbol above {}", slot, kLargestDcSymbol);
  }
  HuffmanTable table;
  std::ranges::copy(counts, table.counts.begin());
  std::ranges::copy(symbols, table.symbols.begin());
  return table;
}

}  // namespace keel::jpeg
