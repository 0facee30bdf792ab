// libjpeg-turbo's decompressor, with exceptions for its errors and silence for its warnings.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "jpeg/header.h"

namespace keel::jpeg::cpu {

// Throws BadFile, or std::bad_alloc.
class Reader {
 public:
  Reader(File file, const Limits& limits);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  // Returns how many samples a pixel of the rows will have. That is not `channels` where the
  // conversion is left to the caller: from grey, from CMYK, and in a lossless file.
  int start(const Header& header, int channels);

  void read(std::span<uint8_t*> rows);

  // Reads on to the end of the image, which may yet turn out to be cut off.
  void finish();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace keel::jpeg::cpu
