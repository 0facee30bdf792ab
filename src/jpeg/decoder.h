// The interface of every back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/out_of_memory.h"
#include "jpeg/header.h"
#include "keel/jpeg.h"

namespace keel::jpeg {

// One file on its way through a back end.
struct Job {
  File file;
  Header header;
  Shape shape;           // Its channels say what the mode asks for.
  int orientation = 1;   // The one to apply.
  bool partial = false;  // Lost pixels are no error.
  // The part of the file's pixels, before any orientation, that makes the image.
  std::optional<Box> window;
  uint8_t* image = nullptr;
  // Set by a back end that took the job and could not finish it. From the CPU that is an error.
  // From any other, the CPU has the next try.
  std::optional<std::string> failure;

  Box window_or_all() const { return window.value_or(Box{0, 0, header.height, header.width}); }
};

// For std::bad_alloc. The file is not at fault, so this fails the call.
[[noreturn]] inline void fail_to_decode_for_memory(const Header& header) {
  fail_for_memory("could not allocate scratch space on the CPU for a JPEG file of {} x {} pixels",
                  header.width, header.height);
}

// Serves one call. Between `start` and `finish` the caller allocates the images and decodes the
// CPU's share of the batch, so `start` should queue as much as it can and wait for nothing.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  virtual std::optional<std::string> why_not(const Job& job) const = 0;

  // The least window that it can make for a caller who needs those pixels of the file.
  virtual Box window_around(const Header& header, const Box& /*needed*/) const {
    return {0, 0, header.height, header.width};
  }

  // Called at most once, with jobs that have no `image` yet and that outlive the decoder.
  virtual void start(std::span<Job* const> jobs) = 0;

  // Fills each job's image, in the order of the call's stream, or sets its failure.
  virtual void finish() = 0;
};

}  // namespace keel::jpeg
