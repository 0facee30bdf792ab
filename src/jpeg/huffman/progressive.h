// Decodes the scans of a progressive file to coefficients. A scan that refines earlier ones cannot
// be entered in the middle, so this is work for the host.
#pragma once

#include <cstdint>
#include <span>

#include "jpeg/header.h"
#include "jpeg/huffman/symbol.h"
#include "keel/jpeg.h"

namespace keel::jpeg {

// The blocks of one component that the caller wants.
struct WantedBlocks {
  Box window;                       // In blocks. It may be empty.
  int16_t* coefficients = nullptr;  // Row by row, each block quantised and in zigzag order.

  // Null if it is not wanted.
  int16_t* block_at(int64_t row, int64_t column) const {
    row -= window.top;
    column -= window.left;
    if (row < 0 || row >= window.height || column < 0 || column >= window.width) return nullptr;
    return coefficients + (row * window.width + column) * kCoefficients;
  }
};

// `wanted` has an entry for each component, and the header has a progression. Throws BadFile at
// anything unusual, wherever in the file it lies, and leaves the verdict to libjpeg-turbo.
void decode_progression(File file, const Header& header, std::span<const WantedBlocks> wanted);

}  // namespace keel::jpeg
