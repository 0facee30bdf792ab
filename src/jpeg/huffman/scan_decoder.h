// Decodes a scan of a regular file on the host, and throws BadFile at the first sign of lost
// pixels.
//
// libjpeg-turbo's own decoder passes over invalid codes and runs that leave their block. This one
// looks for the damage that the GPU's index kernel looks for.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/cpu/buffer.h"
#include "jpeg/header.h"
#include "jpeg/huffman/copy_data.h"
#include "jpeg/huffman/symbol.h"

namespace keel::jpeg {

using Block = int16_t[kCoefficients];  // Quantised, row by row.

class ScanDecoder {
 public:
  ScanDecoder(File file, const Header& header, const Scan& scan);

  // Writes only the coefficients that are coded, so the blocks should start as zeros.
  void decode_mcu(std::span<Block* const> blocks);

  // Reads the rest of the scan, and keeps nothing.
  void check() &&;

 private:
  // A block's place in its MCU.
  struct Slot {
    uint8_t component;
    uint8_t lookups;
  };

  void start_interval();
  void check_holes() const;
  void check_zero_fill() const;
  [[noreturn]] void refuse_early_end() const;

  File file_;
  File rest_;  // From the next restart interval on.
  std::array<LookupPair, kMostScanComponents> lookups_;
  std::array<Slot, kMostBlocksInMcu> slots_{};
  size_t blocks_in_mcu_ = 0;
  bool zeros_are_flat_;
  int64_t mcus_;
  int64_t mcus_per_interval_;
  int64_t mcu_ = 0;

  // The current restart interval.
  Buffer<uint8_t> stream_;  // Without stuffing.
  size_t stream_bytes_ = 0;
  size_t bit_ = 0;
  int64_t interval_end_ = 0;  // In MCUs.
  int ending_ = kNoMarker;
  std::array<int, kMostScanComponents> dc_{};
};

}  // namespace keel::jpeg
