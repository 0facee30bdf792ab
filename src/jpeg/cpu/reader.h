// libjpeg-turbo's decompressor, with exceptions for its errors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "jpeg/decoder.h"

namespace keel::jpeg::cpu {

enum class OnLoss : uint8_t { kThrow, kFillIn };

// What the reader's rows hold.
struct RowLayout {
  // Of a pixel. That is not the job's channels where the conversion is left to the caller: from
  // grey, from CMYK, and in a lossless file.
  int samples;
  int64_t pixels;
  int64_t margin;  // The pixels before those of the job's window.
};

// Throws BadFile, or std::bad_alloc.
class Reader {
 public:
  // Whatever follows the first `scans` scans is not read.
  Reader(const Job& job, OnLoss on_loss, int scans);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  RowLayout start();

  // Passes over the rows before `row`, and may write anything to `scratch`.
  void skip_to(int64_t row, std::span<uint8_t*> scratch);

  void read(std::span<uint8_t*> rows);

  // Looks for damage in the rest of the file.
  void finish(std::span<uint8_t*> scratch);

  int finished_scans() const;

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace keel::jpeg::cpu
