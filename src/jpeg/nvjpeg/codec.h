// One of nvJPEG's engines, with its state. It serves one thread at a time, in its device's context.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "jpeg/decoder.h"
#include "jpeg/nvjpeg/api.h"
#include "runtime/launch.h"

namespace keel::jpeg::nvjpeg {

struct Task {
  Job* job;
  uint8_t* pixels;  // Contiguous planes, before any orientation.
};

class Codec {
 public:
  // Throws if the current device has no such engine.
  explicit Codec(Engine engine);

  bool supports(File file) const;

  // The tasks all ask for the same number of channels. Waits for the stream, since the next batch
  // uses the same buffers. Returns the cause if the batch failed.
  std::optional<std::string> decode(std::span<const Task> tasks, const runtime::Stream& stream);

 private:
  template <class Object>
  using Owned = std::unique_ptr<Object, Status (*)(Object*)>;

  const Api& api_ = api();
  Owned<Handle> handle_{nullptr, api_.destroy};
  Owned<State> state_{nullptr, api_.destroy_state};
  Owned<ParsedFile> parsed_{nullptr, api_.destroy_parsed};
};

void wait_for(const runtime::Stream& stream);

}  // namespace keel::jpeg::nvjpeg
