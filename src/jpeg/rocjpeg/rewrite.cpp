#include "jpeg/rocjpeg/rewrite.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "base/arithmetic.h"
#include "jpeg/markers.h"
#include "jpeg/vendor.h"

namespace keel::jpeg::rocjpeg {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr int kMostDcSymbols = 12;
constexpr int kMostAcSymbols = 162;

int symbol_count(const HuffmanTable& table) {
  return std::accumulate(table.counts.begin(), table.counts.end(), 0);
}

void append(Bytes& bytes, std::initializer_list<int64_t> values) {
  for (const int64_t value : values) bytes.push_back(static_cast<uint8_t>(value));
}

void append_segment(Bytes& file, int code, const Bytes& body) {
  const auto length = static_cast<int64_t>(body.size()) + 2;
  append(file, {0xFF, code, length >> 8, length});
  file.insert(file.end(), body.begin(), body.end());
}

Bytes quantization_tables(const Header& header) {
  Bytes body;
  for (int slot = 0; const Component& component : header.components) {
    append(body, {slot++});
    for (const uint16_t step : component.quantization) append(body, {step});
  }
  return body;
}

Bytes frame(const Header& header) {
  const int64_t height = round_up(header.height, header.components.front().vertical);
  const int64_t width = round_up(header.width, header.components.front().horizontal);
  Bytes body;
  append(body, {8, height >> 8, height, width >> 8, width, std::ssize(header.components)});
  for (int slot = 0; const Component& component : header.components) {
    append(body, {slot + 1, component.horizontal << 4 | component.vertical, slot});
    ++slot;
  }
  return body;
}

// Luma has the first pair of tables, and chroma shares the second.
Bytes huffman_tables(const Scan& scan) {
  Bytes body;
  const auto add = [&](int name, const HuffmanTable& table) {
    append(body, {name});
    body.insert(body.end(), table.counts.begin(), table.counts.end());
    body.insert(body.end(), table.symbols.begin(), table.symbols.begin() + symbol_count(table));
  };
  for (int slot = 0; slot < std::min<int64_t>(std::ssize(scan.components), 2); ++slot) {
    add(slot, scan.components[slot].dc);
    add(0x10 | slot, scan.components[slot].ac);
  }
  return body;
}

Bytes scan_header(const Scan& scan) {
  Bytes body;
  append(body, {std::ssize(scan.components)});
  for (const ScanComponent& component : scan.components) {
    append(body, {component.index + 1, component.index == 0 ? 0x00 : 0x11});
  }
  append(body, {0, 63, 0});  // Every coefficient, with all its bits.
  return body;
}

}  // namespace

std::optional<std::string> why_not_baseline(const Header& header) {
  for (const Component& component : header.components) {
    if (std::ranges::max(component.quantization) > 255) return "its quantisation needs 16 bits";
  }
  const std::vector<ScanComponent>& components = header.scans.front().components;
  for (const ScanComponent& component : components) {
    if (symbol_count(component.dc) > kMostDcSymbols ||
        symbol_count(component.ac) > kMostAcSymbols) {
      return "a Huffman table has more symbols than a baseline file's";
    }
    if (component.index == 2 &&
        (component.dc != components[1].dc || component.ac != components[1].ac)) {
      return "each chroma component has Huffman tables of its own";
    }
  }
  return std::nullopt;
}

Bytes rewrite(const Job& job) {
  const Scan& scan = job.header.scans.front();
  const File data = entropy_coded_data(job).value();
  Bytes file{0xFF, marker::kStartOfImage};
  append_segment(file, marker::kQuantizationTables, quantization_tables(job.header));
  append_segment(file, marker::kFirstFrame, frame(job.header));
  append_segment(file, marker::kHuffmanTables, huffman_tables(scan));
  if (scan.restart_interval != 0) {
    Bytes interval;
    append(interval, {scan.restart_interval >> 8, scan.restart_interval});
    append_segment(file, marker::kRestartInterval, interval);
  }
  append_segment(file, marker::kStartOfScan, scan_header(scan));
  file.reserve(file.size() + data.size() + 2);
  file.insert(file.end(), data.begin(), data.end());
  append(file, {0xFF, marker::kEndOfImage});
  return file;
}

}  // namespace keel::jpeg::rocjpeg
