// Decodes what one scan of a progressive file holds of the AC coefficients.
#pragma once

#include <cstdint>
#include <vector>

#include "jpeg/header.h"
#include "jpeg/huffman/progressive.h"
#include "jpeg/huffman/symbol.h"

namespace keel::jpeg {

using Ranks = uint64_t;  // A bit for each place in a block's zigzag.

// What the scans so far have made of a component.
struct ComponentBlocks {
  WantedBlocks wanted;
  int columns = 0;
  std::vector<Ranks> nonzero;  // For every block, wanted or not.
};

// A restart interval of a scan.
struct CodedInterval {
  File stream;  // Without stuffing. kBlockPadding zeros follow it.
  int64_t first_mcu;
  int64_t mcus;

  // Calls `visit(row, column)` for each MCU.
  void for_each_mcu(int columns, const auto& visit) const {
    auto row = static_cast<int>(first_mcu / columns);
    auto column = static_cast<int>(first_mcu % columns);
    for (int64_t left = mcus; left > 0; --left) {
      visit(row, column);
      if (++column == columns) column = 0, ++row;
    }
  }
};

[[noreturn]] inline void give_up_progression() { throw BadFile("its data is damaged"); }

void decode_band(const ProgressiveScan& scan, const Lookup& lookup, const CodedInterval& interval,
                 ComponentBlocks& component);

}  // namespace keel::jpeg
