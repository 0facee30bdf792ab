// The interface of every back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "jpeg/header.h"
#include "keel/jpeg.h"

namespace keel::jpeg {

// One file on its way through a back end.
struct Job {
  File file;
  Header header;
  Shape shape;          // Its channels say what the mode asks for.
  int orientation = 1;  // The one to apply.
  uint8_t* image = nullptr;
  // Set by a back end that took the job and could not finish it. From the CPU that is an error.
  // From any other, the CPU has the next try.
  std::optional<std::string> failure;
};

// Serves one call. Between `start` and `finish` the caller allocates the images and decodes the
// CPU's share of the batch, so `start` should queue as much as it can and wait for nothing.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  virtual std::optional<std::string> why_not(const Job& job) const = 0;

  // Called at most once, with jobs that have no `image` yet and that outlive the decoder.
  virtual void start(std::span<Job* const> jobs) = 0;

  // Fills each job's image, in the order of the call's stream, or sets its failure.
  virtual void finish() = 0;
};

}  // namespace keel::jpeg
