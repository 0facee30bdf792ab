// libjpeg-turbo's decompressor, with exceptions for its errors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "jpeg/decoder.h"

namespace keel::jpeg::cpu {

enum class OnLoss : uint8_t { kThrow, kFillIn };

// Throws BadFile, or std::bad_alloc.
class Reader {
 public:
  // Whatever follows the first `scans` scans is not read.
  Reader(const Job& job, OnLoss on_loss, int scans);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  // Returns how many samples a pixel of the rows will have. That is not the job's channels where
  // the conversion is left to the caller: from grey, from CMYK, and in a lossless file.
  int start();

  void read(std::span<uint8_t*> rows);

  int finished_scans() const;

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace keel::jpeg::cpu
