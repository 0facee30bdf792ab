// Copies between the host and a GPU, and waiting for them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/launch.h"

namespace keel::runtime {

struct Driver;

// Both return at once if the host's side is pinned. Any thread may call them.
void copy_to_device(void* target, const void* source, size_t bytes, const Stream& stream);
void copy_to_host(void* target, const void* source, size_t bytes, const Stream& stream);

// A point in a stream's work.
class Event {
 public:
  explicit Event(int device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void record(const Stream& stream);
  bool has_passed() const;
  void wait() const;

 private:
  const Driver& api_;
  int device_;
  void* event_ = nullptr;
};

// Throws std::invalid_argument if a graph is being captured: `op` has to wait for the stream.
void require_no_capture(const char* op, const Stream& stream);

// Pinned host memory for copies on one stream, on loan from a pool, since pinning takes far longer
// than copying. It is lent again only when the work queued before its end is done.
class PinnedBuffer {
 public:
  PinnedBuffer(size_t bytes, const Stream& stream);
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer();

  uint8_t* data() const;

  struct Block;

 private:
  Stream stream_;
  std::unique_ptr<Block> block_;
};

}  // namespace keel::runtime
